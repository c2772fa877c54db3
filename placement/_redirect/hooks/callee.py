"""Whose code a call goes to: the program's, or an installed library's, such as torch."""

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


def library_of(function: Any) -> str:
    """The installed module that takes the arguments. Empty where the program's code may."""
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
    if not isinstance(module, str) or module == "__main__":
        return ""
    if module.partition(".")[0] == "torch":
        return module
    if module not in sys.modules:
        return ""
    file = getattr(sys.modules[module], "__file__", None)
    return "" if file and files.is_own(file) else module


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
