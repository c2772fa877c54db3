"""Collates a batch in a worker so that its large tensors are made in slabs, and need no copy."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate
from torch.utils.data._utils import collate

from placement._prefetch.parcels import SMALL_BYTES
from placement._prefetch.slabs import Pool

_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)


class Collator:
    def __init__(self, function: Callable[[Any], Any], pool: Pool | None) -> None:
        self._function, self.pool = function, pool
        self._joins_large_tensors = pool is not None  # until a batch shows otherwise

    def __call__(self, samples: Any) -> Any:
        if self._function is default_collate:
            functions = {**collate.default_collate_fn_map, Tensor: self._stack}
            return collate.collate(samples, collate_fn_map=functions)
        if not (self.pool and self._joins_large_tensors):
            return self._function(samples)
        with _JoinInSlabs(self.pool) as mode:
            batch = self._function(samples)
        self._joins_large_tensors = mode.has_joined  # the mode slows every other call
        return batch

    def _stack(self, tensors: list[Tensor], *, collate_fn_map: Any) -> Any:
        """`default_collate` would open a new shared-memory file for even the smallest result."""
        first, usual = tensors[0], collate.default_collate_fn_map[Tensor]
        if _is_ordinary(first) and usual is collate.collate_tensor_fn:
            size, shape = first.nbytes * len(tensors), (len(tensors), *first.shape)
            if size <= SMALL_BYTES:
                return torch.stack(tensors, out=first.new_empty(shape))
            if self.pool and (out := _room(self.pool, first, size)) is not None:
                return torch.stack(tensors, out=out.resize_(shape))
        return usual(tensors, collate_fn_map=collate_fn_map)


def _is_ordinary(tensor: object) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)


def _room(pool: Pool, like: Tensor, size: int) -> Tensor | None:
    """An empty tensor that can grow to this size in a slab."""
    with suppress(OSError, RuntimeError):  # such as too many open files
        return like.new_empty(0).set_(pool.new_storage(size), 0, (0,), (1,))
    return None


class _JoinInSlabs(TorchFunctionMode):
    """For the user's own function, whose `torch.stack` would fault in new memory for each batch."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.has_joined = pool, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _JOINS and args and kwargs.get("out") is None:
            if (out := self._room_for(args[0])) is not None:
                self.has_joined, kwargs = True, {**kwargs, "out": out}
        elif func is Tensor.resize_ or func is Tensor.resize_as_:
            self._let_it_grow(args[0])
        return func(*args, **kwargs)

    def _room_for(self, tensors: Any) -> Tensor | None:
        if not (isinstance(tensors, (list, tuple)) and all(map(_is_ordinary, tensors))):
            return None
        size = sum(tensor.nbytes for tensor in tensors)
        if size <= SMALL_BYTES or torch.is_autocast_enabled("cpu"):
            return None
        is_uniform = all(t.dtype == tensors[0].dtype and not t.requires_grad for t in tensors)
        return _room(self._pool, tensors[0], size) if is_uniform else None

    def _let_it_grow(self, tensor: Tensor) -> None:
        if _is_ordinary(tensor) and self._pool.holds(storage := tensor.untyped_storage()):
            tensor.set_(storage.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
