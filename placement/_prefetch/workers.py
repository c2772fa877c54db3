"""Starts a `DataLoader`'s workers through a twin of it, whose batches travel as parcels."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, default_collate

from placement._prefetch import slabs
from placement._prefetch.collation import collate_in_slabs
from placement._prefetch.inbox import Inbox
from placement._prefetch.parcels import Parcel
from placement._walk.type_info import TYPES

_Batch = TypeVar("_Batch")
_HELD_BY_THE_LOOP = 6  # batches, besides those that are on their way


def iterate(batches: Iterable[_Batch], depth: int) -> Iterator[_Batch]:
    """Like `iter`. Persistent workers become the loader's own, as they would have."""
    if not isinstance(batches, DataLoader):
        return iter(batches)
    forget_ended_workers(vars(batches).get("_iterator"))
    if not _can_have_a_twin(batches):
        return iter(batches)
    patience = (batches.prefetch_factor or 2) + depth + _HELD_BY_THE_LOOP
    twin = object.__new__(type(batches))
    vars(twin).update(vars(batches), collate_fn=_Sender(batches.collate_fn, patience))
    iterator: Iterator[_Batch] = iter(twin)
    # What a subclass notes as it starts an epoch, it would have noted on the loader itself.
    vars(batches).update({name: v for name, v in vars(twin).items() if name != "collate_fn"})
    return iterator


def _can_have_a_twin(loader: DataLoader[Any]) -> bool:
    kind = type(loader)
    if kind.__iter__ is not DataLoader.__iter__ or hasattr(kind, "__del__") or TYPES[kind].slots:
        return False
    return loader.num_workers > 0 and loader._iterator is None


def forget_ended_workers(iterator: object) -> None:
    """Their slabs would otherwise last as long as the iterator."""
    state = getattr(iterator, "__dict__", {})
    if isinstance(sender := state.get("_collate_fn"), _Sender):
        alive = {worker.pid for worker in state.get("_workers", ()) if worker.is_alive()}
        vars(sender)["_inbox"].keep_only(alive)


class _Sender:
    """Stands in for the loader's `collate_fn`, attributes and all."""

    def __init__(self, function: Callable[[Any], Any], patience: int) -> None:
        vars(self).update(_function=function, _patience=patience, _main_process=os.getpid())
        vars(self).update(_inbox=Inbox(), _pool=None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle asks before there is a function
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    def __call__(self, samples: Any) -> Any:
        if os.getpid() == self._main_process:
            return self._function(samples)
        if self._pool is None and slabs.are_possible():
            vars(self)["_pool"] = slabs.Pool(self._patience)
        if self._function is default_collate:
            return Parcel(collate_in_slabs(samples, self._pool), self._pool, self._inbox.name)
        return Parcel(self._function(samples), self._pool, self._inbox.name)
