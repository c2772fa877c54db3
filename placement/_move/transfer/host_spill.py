"""Lets a cast fit on a full device, by keeping the originals on the host until it is over.

An original is parked in place, so that all our references to it give up the memory at once.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from placement._move.parameters import give_data
from placement._move.rollback.undo import Undo
from placement._walk.graph import Graph
from placement._walk.leaf import is_trainable

# Running out of memory is slow, as the allocator first empties its cache.
_BYTES_AT_A_TIME = 2**30


class _Original(NamedTuple):
    tensors: list[Tensor]  # all over the same data
    device: torch.device
    dtype: torch.dtype


class Parking:
    def __init__(self, undos: list[Undo]) -> None:
        self._undos = undos
        self._allowed: set[int] = set()
        self._superseded: deque[_Original] = deque()
        self._parked: list[_Original] = []

    def allow(self, walk: Graph) -> None:
        """For what keeps its identity, and what the user cannot have another reference to."""
        held = walk.below(_held_elsewhere(walk), lambda part: id(part) not in walk.in_place)
        gradients = walk.gradients()
        for key, leaf in (walk.leaves | gradients).items():
            is_trained = leaf.is_registered and is_trainable(leaf.tensor)
            if is_trained or key in gradients or key not in held:
                self._allowed.add(key)

    def offer(self, tensor: Tensor) -> None:
        """Say that `tensor` has been cast, and is needed only for a rollback."""
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if id(tensor) in self._allowed and tensor.is_leaf and is_dense:
            saved = [u.tensors[id(tensor)].data for u in self._undos if id(tensor) in u.tensors]
            self._superseded.append(_Original([tensor, *saved], tensor.device, tensor.dtype))

    def make_room(self) -> bool:
        freed = 0
        while self._superseded and freed < _BYTES_AT_A_TIME:
            tensors, device, dtype = self._superseded.popleft()
            # A parameter may have its new data already.
            if tensors := [t for t in tensors if (t.device, t.dtype) == (device, dtype)]:
                self._parked.append(_Original(tensors, device, dtype))
                _send(tensors, torch.device("cpu"))
                freed += tensors[0].nbytes
        return freed > 0

    def return_all(self) -> bool:
        """For a rollback. False if nothing was parked."""
        if not self._parked:
            return False
        gc.collect()
        while self._parked:
            _send(self._parked[-1].tensors, self._parked[-1].device)
            self._parked.pop()
        return True


def _held_elsewhere(walk: Graph) -> list[int]:
    """What has more references than the walk accounts for. A miscount only costs us the room."""
    things: dict[int, Any] = {key: leaf.tensor for key, leaf in walk.leaves.items()}
    things |= {**walk.objects, 0: object()}  # the last shows how many the counting itself adds
    known = Counter(id(link[0]) for links in walk.links.values() for link in links)
    known.update([*walk.objects, *walk.leaves])
    known.update({key: len(links) for key, links in walk.links.items()})
    known.update(key for key, leaf in walk.leaves.items() if leaf.is_registered)
    extra = {key: sys.getrefcount(things[key]) - known[key] for key in things}
    return [key for key in things if extra[key] != extra[0] and key not in walk.in_place]


def _send(tensors: list[Tensor], device: torch.device) -> None:
    data = tensors[-1].data.to(device)
    for tensor in tensors:
        give_data(tensor, data)
