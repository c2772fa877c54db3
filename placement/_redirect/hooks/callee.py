"""Tells whether a call goes to redirected code, or to a library that is not, such as torch."""

from __future__ import annotations

import sys
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._redirect.rewrite import files
from placement._redirect.tracing import untraced

__tracebackhide__ = True

_packages_with_torch = {"torch"}
redirected_modules = {"__main__"}  # a cache, which `_if_not_redirected` fills


def library_of(function: Any) -> str:
    """Return the name of the unredirected module that gets this call, or "" if there is none."""
    if isinstance(function, torch.nn.Module):
        return ""
    if isinstance(function, type):
        return _library_of_a_class(function)
    if isinstance(function, partial):
        return library_of(function.func)
    is_in_c = not is_dynamo_compiling() and type(function) is BuiltinMethodType
    if is_in_c and isinstance(function.__self__, Tensor):
        return "torch"
    if is_dynamo_compiling() and isinstance(function, MethodType):
        function = function.__func__  # older Dynamo cannot read a bound method's `__module__`
    return _if_not_redirected(getattr(function, "__module__", None))


@untraced
def _library_of_a_class(kind: type) -> str:
    """Return the unredirected module that implements this class's constructor, or "".

    A base such as pydantic's does not count: it only stores the fields that the program's own class
    declares.
    """
    library = library_of_a_member(kind, "__init__", "__new__")
    return library if _if_not_redirected(kind.__module__) or uses_torch(library) else ""


@untraced
def library_of_a_member(kind: type, *names: str) -> str:
    """Return the unredirected module from which a class gets any of these members, or ""."""
    definers = (base for base in kind.__mro__ if any(name in vars(base) for name in names))
    return _if_not_redirected(next(definers, kind).__module__)


@untraced
def _if_not_redirected(module: object) -> str:
    """Return the module's name if it is loaded and not redirected, and otherwise ""."""
    if not isinstance(module, str) or module in redirected_modules:
        return ""
    if module.partition(".")[0] == "torch":
        return module
    if module not in sys.modules or module.startswith("placement._redirect."):
        return ""
    file = getattr(sys.modules[module], "__file__", None)
    if not (isinstance(file, str) and files.is_redirected(file)):
        return module
    redirected_modules.add(module)
    return ""


@untraced
def uses_torch(module: str) -> bool:
    """Return True if the named module's top-level package has imported torch.

    To any other library, `device=1` may be a loudspeaker, and `device="cuda"` an entry for a log.
    """
    package = module.partition(".")[0]
    if not package or package in sys.stdlib_module_names:
        return False
    if package not in _packages_with_torch:
        parts = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package)
        if any(getattr(part, "__dict__", {}).get("torch") is torch for part in parts):
            _packages_with_torch.add(package)
    return package in _packages_with_torch
