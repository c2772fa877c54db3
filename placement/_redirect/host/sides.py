"""With the CPU as the device, a move to it or from it must still copy, as programs rely on.

So a storage remembers on which side a move or a factory has put it. One that torch has computed
has no side: it passes for the device's, and any move copies it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter

from placement._redirect.devices import HOST, DeviceClass, as_cuda, current_stand_in
from placement._redirect.host.cpu import Cpu
from placement._redirect.target import target

__tracebackhide__ = True

ON_DEVICE, ON_HOST, UNKNOWN = "device", "host", "unknown"
_SIDE, _IS_PINNED = "_placement_side", "_placement_is_pinned"  # torch never saves these


def are_told_apart() -> bool:
    """Return True if a tensor's own `device` does not say whether the program has moved it."""
    return isinstance(target.hardware, Cpu)


def is_cuda(tensor: Tensor) -> bool:
    device = tensor.device
    return as_cuda(device)[0] and (device.type != "cpu" or side_of(tensor) != ON_HOST)


def device_of(tensor: Tensor) -> torch.device:
    if not are_told_apart() or is_dynamo_compiling() or tensor.device.type != "cpu":
        return tensor.device
    return current_stand_in() if is_cuda(tensor) else HOST


def side_named(device: Any) -> str | None:
    """Of a device that has been made real. None where there is no copy for us to make."""
    if not (are_told_apart() and target.is_used):
        return None
    if isinstance(device, str):
        return ON_HOST if device == "cpu" else None
    if not isinstance(device, DeviceClass) or device.type != "cpu":
        return None
    return ON_HOST if device is HOST else ON_DEVICE


def _storage(value: Any) -> Any:
    if is_dynamo_compiling():
        return None
    if isinstance(value, torch.UntypedStorage):
        return value
    try:
        return value.untyped_storage() if isinstance(value, Tensor) else None
    except (RuntimeError, ValueError):  # sparse, batched by vmap, or not yet initialized
        return None


def side_of(tensor: Tensor) -> str:
    if is_dynamo_compiling():
        from placement._redirect.host.compiled import ask_of_the_input

        return ask_of_the_input(side_of, tensor) or UNKNOWN
    storage = _storage(tensor)
    if storage is None or hasattr(storage, _SIDE):
        return getattr(storage, _SIDE, UNKNOWN)
    is_numpys = not (storage.resizable() or storage.is_shared())
    return ON_HOST if is_numpys else UNKNOWN


def put(value: Any, side: str) -> None:
    parts = (*value.parameters(), *value.buffers()) if isinstance(value, Module) else (value,)
    for storage in map(_storage, parts):
        if storage is not None:
            setattr(storage, _SIDE, side)


def note_loaded(storage: Any, device: Any, *, was_asked_for: bool) -> None:
    """A storage that its file says is the CPU's may have been saved from either side."""
    if str(device) == "cpu":
        put(storage, ON_HOST if was_asked_for else UNKNOWN)


def crossed(tensor: Tensor, moved: Tensor, side: str) -> Tensor:
    """`moved` is what torch made of `tensor` for a move to that side."""
    known = side_of(tensor)
    # A copy would be no leaf, and no program that works on CUDA depends on that.
    may_be_trained = (
        known == UNKNOWN and side == ON_DEVICE and tensor.requires_grad and tensor.is_leaf
    )
    if known != side and not may_be_trained and tensor.device.type == "cpu":
        moved = tensor.clone() if moved is tensor else moved
    if not is_dynamo_compiling():
        put(moved, side)
    return moved


def cross_in_place(module: Module, side: str) -> None:
    def cross(tensor: Tensor) -> Tensor:
        needs_a_copy = type(tensor) in (Tensor, Parameter) and side_of(tensor) != side
        moved = tensor.clone() if needs_a_copy else tensor
        put(moved, side)
        return moved

    Module._apply(module, cross)


def as_if_pinned(tensor: Tensor) -> Tensor:
    """For every device that has no pinned memory."""
    if (storage := _storage(tensor)) is not None:
        vars(storage).update({_SIDE: ON_HOST, _IS_PINNED: True})
    return tensor


def is_as_if_pinned(tensor: Tensor) -> bool:
    return hasattr(_storage(tensor), _IS_PINNED)
