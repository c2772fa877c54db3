"""Whose code a call goes to: code that sees CUDA, or a library's that does not, such as torch."""

from __future__ import annotations

import sys
from functools import partial
from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._redirect.rewrite import files
from placement._redirect.tracing import untraced

__tracebackhide__ = True

_packages_with_torch = {"torch"}
redirected_modules = {"__main__"}  # those that have been asked about


def library_of(function: Any) -> str:
    """Return the module that takes the arguments, or nothing where redirected code may."""
    if isinstance(function, torch.nn.Module):
        return ""
    if isinstance(function, type):
        return _library_of_a_class(function)
    if isinstance(function, partial):
        return library_of(function.func)
    is_in_c = not is_dynamo_compiling() and type(function) is BuiltinMethodType
    if is_in_c and isinstance(function.__self__, Tensor):
        return "torch"
    return _if_installed(getattr(function, "__module__", None))


@untraced
def _library_of_a_class(kind: type) -> str:
    """A base such as pydantic's only keeps the fields that the program's own class declares."""
    library = library_of_a_member(kind, "__init__", "__new__")
    return library if _if_installed(kind.__module__) or uses_torch(library) else ""


@untraced
def library_of_a_member(kind: type, *names: str) -> str:
    """The program's own class may inherit it."""
    definers = (base for base in kind.__mro__ if any(name in vars(base) for name in names))
    return _if_installed(next(definers, kind).__module__)


@untraced
def _if_installed(module: object) -> str:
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
    """To another library, `device=1` may be a loudspeaker, and `device="cuda"` a log's entry."""
    package = module.partition(".")[0]
    if not package or package in sys.stdlib_module_names:
        return False
    if package not in _packages_with_torch:
        parts = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package)
        if any(getattr(part, "__dict__", {}).get("torch") is torch for part in parts):
            _packages_with_torch.add(package)
    return package in _packages_with_torch
