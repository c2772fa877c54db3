"""Chooses the stand-in for a method such as `to` or `cuda`, by the class that defines it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.nn.utils.rnn import PackedSequence

from placement._redirect.cuda import checkpoints, generators, moves, pinned, tensor_types
from placement._redirect.hooks.callee import library_of, library_of_a_member, uses_torch
from placement._redirect.rewrite import files, marks

__tracebackhide__ = True

_TENSOR_METHODS: dict[str, Callable[..., Any]] = {
    "get_device": moves.get_device,
    "pin_memory": pinned.pin_memory,
    "is_pinned": pinned.is_pinned,
    "record_stream": moves.record_stream,
    "numpy": moves.numpy,
}
_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


def stand_in(owner: Any, name: str, found: Any) -> Callable[..., Any] | None:
    """Return the stand-in for `found`, which is `owner`'s method `name`, or None to keep it."""
    if name == "get_state":
        return (
            partial(generators.generator_state, found) if type(owner) is torch.Generator else None
        )
    if name == "cuda" and isinstance(owner, (Tensor, Module)) and _has_replaced_tensor_cuda():
        return None
    if type(owner) is Tensor or type(owner) is Parameter:
        return _bound_stand_in(owner, name, found)
    if isinstance(owner, type):
        is_torchs = issubclass(owner, (Tensor, Module)) and library_of_a_member(owner, name)
        bind = partial if is_dynamo_compiling() else _UnboundMethod
        return bind(_call_unbound, name, found) if is_torchs else None
    if is_dynamo_compiling() and isinstance(owner, (Tensor, Module)):
        return (
            _bound_stand_in(owner, name, found) if library_of_a_member(type(owner), name) else None
        )
    if not (callable(found) and uses_torch(library_of(found))):
        return None
    if type(owner) is super:
        return _bound_stand_in(found.__self__, name, found, is_inherited=True)
    return _bound_stand_in(owner, name, found)


def _has_replaced_tensor_cuda() -> bool:
    """Return True if `Tensor.cuda` is now a redirected function, which then decides the move.

    Not in compiled code, where Dynamo would run that function on fake tensors.
    """
    code = None if is_dynamo_compiling() else getattr(Tensor.cuda, "__code__", None)
    return code is not None and files.is_redirected(code.co_filename)


def _bound_stand_in(
    owner: Any, name: str, found: Any, is_inherited: bool = False
) -> Callable[..., Any] | None:
    """Return the stand-in for a method such as `to` or `cuda`, bound to `owner`, or None."""
    if name == "to":
        return partial(moves.to, owner, found)
    if name == "cuda":
        if isinstance(owner, _STORAGES):
            return partial(checkpoints.cuda_storage, owner)
        # torch's own `cuda` does not call a subclass's `to`, which may itself call `cuda`.
        if isinstance(owner, Module) and (is_inherited or type(owner).cuda is Module.cuda):
            return partial(moves.cuda, owner, partial(Module.to, owner))
        has_to = isinstance(owner, Tensor) or hasattr(owner, "to")
        return partial(moves.cuda, owner, owner.to) if has_to else None
    if name == "cpu" and isinstance(owner, PackedSequence):  # its own `cpu` reads only the type
        return partial(moves.to, owner, owner.to, "cpu")
    if name == "get_device" and isinstance(owner, _STORAGES):
        return partial(moves.get_device, owner)
    if not isinstance(owner, (Tensor, Module)):
        return None
    if name in marks.WIDENING:
        return partial(moves.to_double, owner, found, name == "cdouble")
    if name == "cpu":
        return partial(moves.cpu, owner, found)
    if name == "type":
        return partial(tensor_types.type_of, owner, found)
    return partial(_TENSOR_METHODS[name], owner) if isinstance(owner, Tensor) else None


class _UnboundMethod(partial[Any]):
    """The stand-in for a method such as `Tensor.to`, which equals and binds as the original does.

    A tensor subclass keeps such methods as keys, and torch looks the originals up.
    """

    def __eq__(self, other: object) -> bool:
        return bool(self.args[1] == (other.args[1] if type(other) is _UnboundMethod else other))

    def __hash__(self) -> int:
        return hash(self.args[1])

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    @property
    def __name__(self) -> str:
        return str(self.args[0])


def _call_unbound(name: str, function: Any, owner: Any, /, *arguments: Any, **options: Any) -> Any:
    """Redirect a method that is called through its class, as in `Tensor.cuda(x)`."""
    found = partial(function, owner)
    ours = _bound_stand_in(owner, name, found, is_inherited=True)
    return (found if ours is None else ours)(*arguments, **options)
