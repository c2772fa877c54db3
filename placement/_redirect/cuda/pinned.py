"""Pinned memory. Where the device has none, it is a plain copy that says it is pinned."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._redirect.cuda.moves import has_streams
from placement._redirect.report import notes

__tracebackhide__ = True

_IS_PINNED = "_placement_is_pinned"  # torch never saves a storage's attributes


def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if has_streams():
        return tensor.pin_memory()
    return tensor if is_pinned(tensor) else as_if_pinned(tensor.clone())


def is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return tensor.is_pinned() if has_streams() else hasattr(_storage(tensor), _IS_PINNED)


def as_if_pinned(made: Any) -> Any:
    if not is_dynamo_compiling():
        notes.change("memory is not pinned")
    if (storage := _storage(made)) is not None:
        setattr(storage, _IS_PINNED, True)
    return made


def _storage(value: Any) -> Any:
    if isinstance(value, Tensor) and not is_dynamo_compiling():
        with suppress(RuntimeError, ValueError):  # sparse, batched by vmap, or not yet initialized
            return value.untyped_storage()
    return None
