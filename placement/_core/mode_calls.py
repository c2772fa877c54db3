"""Recovers the call that was really made, from the one that torch gives a function mode.

A mode that made the given call would change results in two ways. torch names the function by
looking it up again (torch/csrc/utils/python_arg_parser.cpp), so after `F.relu = wrapper` the
wrapper would run twice. And some functions leave out an argument, as `F.l1_loss` does its `weight`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FrameType, FunctionType, GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OperatorBase, OpOverloadPacket
from torch.overrides import handle_torch_function

__tracebackhide__ = True

_ACCESSORS = ("__get__", "__set__")
_IN_C = tuple(f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special", "sparse"))
_IN_PYTHON = (
    *("torch", "torch.functional", "torch.nn.functional", "torch.nn.init", "torch.autograd"),
    *("torch._lowrank", "torch._lobpcg", "torch.distributed.distributed_c10d"),
)
_NEVER_WRAPPERS = (BuiltinFunctionType, OperatorBase, OpOverloadPacket)
_FOLDED_IN = ("grad_variables",)  # left out since its value is in another argument by then

given_faithfully: set[Any] = set()  # torch's own functions that pass on all their arguments
_originals: dict[str, dict[str, Any]] = {}  # by module, or "Tensor", and then by name


def remember_originals() -> None:
    """Record the functions that torch gives to modes, before the program can replace any."""
    in_c = vars(torch._C.TensorBase)
    _originals.setdefault("Tensor", {**in_c, **vars(Tensor)})
    for name in (*_IN_C, *_IN_PYTHON):
        _originals.setdefault(name, dict(getattr(sys.modules.get(name), "__dict__", {})))
    for member in (*in_c.values(), *(x for name in _IN_C for x in _originals[name].values())):
        if isinstance(member, GetSetDescriptorType):
            given_faithfully.update(getattr(member, name) for name in _ACCESSORS)
        elif inspect.isroutine(member):
            given_faithfully.add(member)


def real_call(function: Any, arguments: Any, options: Any, caller: FrameType) -> tuple[Any, Any]:
    """Return the function and the keyword arguments of the call that a mode was told of.

    `caller` is the frame that called the mode's `__torch_function__`.
    """
    if caller.f_code is not handle_torch_function.__code__ or (asker := caller.f_back) is None:
        if isinstance(function, _NEVER_WRAPPERS):
            given_faithfully.add(function)
        is_original = function in given_faithfully
        return function if is_original else _original_of(function, ("Tensor", *_IN_C)), options
    if asker.f_code is getattr(function, "__code__", None) and function in given_faithfully:
        return function, options
    module = asker.f_globals.get("__name__")
    home = "Tensor" if module == "torch._tensor" else module
    if home not in _originals:
        return function, options
    original = _original_of(function, [home], asker.f_code.co_names)
    if left_out := _left_out(original, arguments, options or {}, asker):
        return original, {**(options or {}), **left_out}
    given_faithfully.add(original)
    return original, options


def _original_of(function: Any, homes: Iterable[str], names: Iterable[str] = ()) -> Any:
    """Return torch's function whose place this one has taken, in one of these homes, or itself.

    With `names`, only those places are looked at. A property's `__get__` counts as a function.
    """
    accessor = getattr(function, "__name__", None)
    member = getattr(function, "__self__", None) if accessor in _ACCESSORS else function
    for home in homes:
        now = getattr(Tensor if home == "Tensor" else sys.modules.get(home), "__dict__", {})
        for name in names or list(now):
            if name in now and now[name] is member and name in _originals.get(home, ()):
                original = _originals[home][name]
                return getattr(original, accessor) if accessor in _ACCESSORS else original
    return function


def _left_out(function: Any, arguments: Any, options: Any, asker: FrameType) -> dict[str, Any]:
    """Return the arguments that a torch function, running in `asker`, has not passed on."""
    if not isinstance(function, FunctionType) or function.__code__ is not asker.f_code:
        return {}
    code = asker.f_code
    by_position = min(len(arguments), code.co_argcount)
    names = code.co_varnames[by_position : code.co_argcount + code.co_kwonlyargcount]
    return {name: asker.f_locals[name] for name in names if name not in (*options, *_FOLDED_IN)}
