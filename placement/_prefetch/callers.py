"""Tells a `collate_fn` which loader is calling it, and so what will become of its result.

A loader that was built from a stand-in's attributes has no other part of ours, and torch passes a
`collate_fn` nothing but samples. So the answer comes from the call stack.
"""

from __future__ import annotations

import sys
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

_ACCELERATE = "accelerate.data_loader"
_LOADERS_MODULES = ("torch.utils.data.", "torchdata.", _ACCELERATE)


class Caller(NamedTuple):
    prefetch_factor: int = 0  # none without workers
    pins: bool = False  # it calls `pin_memory` on the batch
    device: str | None = None  # where it then sends the batch; a worker may not know the type
    calls_to_first: bool = False  # it does so by the batch's `to`, before it looks inside

    @property
    def has_workers(self) -> bool:
        return self.prefetch_factor > 0


def is_a_loaders(frame: FrameType) -> bool:
    """Return True if the frame hands what its call returns straight to a loader's iterator."""
    return _module_of(frame) == "torch.utils.data._utils.fetch"


def calling_loader() -> Caller | None:
    """Describe the innermost iterator on the stack. A forked worker still has its parent's."""
    caller = None
    for frame, _ in walk_stack(sys._getframe()):
        if not _module_of(frame).startswith(_LOADERS_MODULES):
            if caller:
                break
        elif caller is None:
            if isinstance(iterator := frame.f_locals.get("self"), _BaseDataLoaderIter):
                caller = Caller(getattr(iterator, "_prefetch_factor", 0), iterator._pin_memory)
        elif _module_of(frame) == _ACCELERATE and (placing := _placed_by_accelerate(frame, caller)):
            return placing
    return caller


def _placed_by_accelerate(frame: FrameType, caller: Caller) -> Caller | None:
    loader = frame.f_locals.get("self")
    if type(loader).__name__ == "DataLoaderDispatcher":  # it joins and splits the batches
        return caller._replace(device=str(frame.f_globals["PartialState"]().device))
    if type(loader).__name__ == "DataLoaderShard":
        # A stateful one starts its workers in its constructor, before it has the attribute.
        device = frame.f_locals.get("device", vars(loader).get("device"))
        return None if device is None else caller._replace(device=str(device), calls_to_first=True)
    return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
