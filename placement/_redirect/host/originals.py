"""Finds the torch function that was really called, where the program has replaced it by name.

torch tells a function mode which function was called by looking its name up again
(torch/csrc/utils/python_arg_parser.cpp). After `F.relu = wrapper`, a mode that called what it was
given would run the wrapper twice.
"""

from __future__ import annotations

import inspect
import sys
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor
from torch._ops import OperatorBase, OpOverloadPacket
from torch.overrides import handle_torch_function

__tracebackhide__ = True

_ACCESSORS = ("__get__", "__set__")
_MODULES_IN_C = ("_nn", "_linalg", "_fft", "_special", "_sparse", "_nested")
_MODULES_IN_PYTHON = (
    *("torch", "torch.functional", "torch.nn.functional", "torch.nn.init", "torch.autograd"),
    *("torch._lowrank", "torch._lobpcg", "torch.distributed.distributed_c10d"),
)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_NEVER_REPLACEMENTS = (BuiltinFunctionType, OperatorBase, OpOverloadPacket)

torchs_own: set[Any] = set()
_in_python: dict[CodeType, FunctionType] = {}
_in_c: dict[Any, dict[str, Any]] = {}  # by the class or module in which torch looks the names up


def start() -> None:
    """Remember the functions that torch offers to function modes, before any is replaced."""
    _in_c[Tensor] = dict(vars(torch._C.TensorBase))
    for name in _MODULES_IN_C:
        _in_c[getattr(torch._C, name)] = dict(vars(getattr(torch._C, name)))
    modules = filter(None, (sys.modules.get(name) for name in _MODULES_IN_PYTHON))
    for members in (*map(vars, (*modules, Tensor)), *_in_c.values()):
        for member in list(members.values()):
            _remember(member)


def _remember(member: Any) -> None:
    """Record a member of one of torch's modules or classes, if it is a function or a property."""
    if isinstance(member, GetSetDescriptorType):
        torchs_own.update(getattr(member, name) for name in _ACCESSORS)
    elif isinstance(member, _FUNCTIONS):
        torchs_own.add(member)
        if isinstance(inner := inspect.unwrap(member), FunctionType):
            _in_python[inner.__code__] = inner


def original_of(function: Any, caller: FrameType) -> Any:
    """Return torch's own function, if the one that a function mode was given has replaced it.

    `caller` is the frame that called the mode. Any other function is returned unchanged.
    """
    if isinstance(function, _NEVER_REPLACEMENTS):
        return function
    if caller.f_code is handle_torch_function.__code__ and caller.f_back:
        return _in_python.get(caller.f_back.f_code, function)
    if (accessor := getattr(function, "__name__", None)) in _ACCESSORS:
        return getattr(_replaced_by(function.__self__), accessor)
    return _replaced_by(function)


def _replaced_by(member: Any) -> Any:
    """Return torch's C function or property whose name this one has taken, or else itself."""
    for home, originals in _in_c.items():
        for name, each in list(vars(home).items()):
            if each is member and name in originals:
                return originals[name]
    return member
