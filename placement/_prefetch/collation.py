"""The default collation, with each large stack made in a slab, so that it needs no copy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils import collate

from placement._prefetch.parcels import MOST_FILES_A_BATCH, SMALL_BYTES
from placement._prefetch.slabs import Pool


def collate_in_slabs(samples: Any, pool: Pool | None) -> Any:
    functions: Any = {**collate.default_collate_fn_map, Tensor: partial(_stack, pool, count())}
    return collate.collate(samples, collate_fn_map=functions)


def _stack(
    pool: Pool | None, slabs_taken: Iterator[int], tensors: list[Tensor], *, collate_fn_map: Any
) -> Any:
    """Stack the tensors. torch's own function opens a shared-memory file for each result."""
    first, usual = tensors[0], collate.default_collate_fn_map[Tensor]
    if _is_ordinary(first) and usual is collate.collate_tensor_fn:
        size, shape = first.nbytes * len(tensors), (len(tensors), *first.shape)
        if size <= SMALL_BYTES or (pool and next(slabs_taken) >= MOST_FILES_A_BATCH):
            return torch.stack(tensors, out=first.new_empty(shape))
        if pool and (storage := _room(pool, size)) is not None:
            return torch.stack(tensors, out=first.new_empty(0).set_(storage).resize_(shape))
    return usual(tensors, collate_fn_map=collate_fn_map)


def _is_ordinary(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)


def _room(pool: Pool, size: int) -> torch.UntypedStorage | None:
    with suppress(OSError, RuntimeError):  # such as too many open files
        return pool.new_storage(size)
    return None
