"""Tells which tensors are the same data, though they are different objects."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeAlias

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

View: TypeAlias = Hashable


def view_of(tensor: Tensor) -> View | None:
    """Equal for two tensors that read the same bytes in the same way. It keeps no memory alive.

    None where torch shows no storage, as for a sparse, nested or lazy tensor, or a wrapper.
    """
    if is_traceable_wrapper_subclass(tensor):
        return None
    try:
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        storage = StorageWeakRef(tensor.untyped_storage())
    except (RuntimeError, ValueError):
        return None
    return storage, layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()
