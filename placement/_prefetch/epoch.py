"""One pass over a loader, which advances only when the loop asks for a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from placement._move.transfer.arrays import is_an_array_of_no_numbers
from placement._prefetch.ahead import ReadAhead
from placement._prefetch.arrivals import can_be_watched
from placement._prefetch.carrier import sending_parcels
from placement._prefetch.in_turn import move_in_turn
from placement._prefetch.inbox import forget_ended_workers
from placement._prefetch.settings import Settings

_Batch = TypeVar("_Batch")


class Epoch(Generic[_Batch]):
    """Moves the batches of the loader's own iterator, whose attributes it passes on."""

    __slots__ = ("_has_begun", "_moved", "_sending_parcels", "_source", "_target", "__weakref__")

    def __init__(self, loader: Any, settings: Settings, start: Callable[[Any], Any] = iter) -> None:
        self._target = target = settings.target()
        self._sending_parcels = partial(sending_parcels, loader)
        self._has_begun = False
        try:
            with self._sending_parcels():
                self._source: Iterator[_Batch] = start(loader)
        finally:
            forget_ended_workers()
        self._moved: Callable[[_Batch], _Batch]
        if target.streams and can_be_watched(self._source):
            self._moved = ReadAhead(self._source, target, settings).hand_over
        else:
            self._moved = partial(move_in_turn, self._source, target, settings.options)

    def __iter__(self) -> Epoch[_Batch]:
        return self

    def __next__(self) -> _Batch:
        try:
            batch = self._fetch()
            return batch if is_an_array_of_no_numbers(batch) else self._moved(batch)
        except BaseException:
            forget_ended_workers()
            raise

    def _fetch(self) -> _Batch:
        if self._has_begun:
            self._target.backend.mark_step()
            return next(self._source)
        self._has_begun = True
        with self._sending_parcels():  # an `__iter__` that yields starts its workers only now
            return next(self._source)

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_source":
            raise AttributeError(f"The iterator of prefetch has no attribute {name!r}.")
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name in Epoch.__slots__
        object.__setattr__(self, name, value) if is_ours else setattr(self._source, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._source, name)
