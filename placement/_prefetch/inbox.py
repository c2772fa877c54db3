"""The main process's side of the workers' slabs."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
from torch import UntypedStorage

from placement._prefetch.settings import Settings
from placement._prefetch.slabs import Loan, Mapping

_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()


class _Forks:
    count = 0


class Inbox:
    """For the workers that have one `collate_fn`, which keeps it alive.

    A batch keeps its own slabs mapped. `moves` are to be made on each batch as it arrives.
    """

    def __init__(self, moves: tuple[Settings, ...], name: int | None = None) -> None:
        self.name, self.moves = name or uuid.uuid4().int, moves
        self._by_worker: dict[int, dict[int, Mapping]] = {}
        _inboxes[self.name] = self
        _watch_forks()

    @staticmethod
    def named(name: int) -> Inbox | None:
        return _inboxes.get(name)

    def __reduce__(self) -> Any:
        """A spawned rank may start workers of its own, whose parcels must find its copy."""
        return _found_or_made, (self.moves, self.name)

    def borrow(self, worker: int, loans: list[Loan], remembered: list[int]) -> list[UntypedStorage]:
        if worker not in self._by_worker:  # a new epoch, in a loader that we may not be iterating
            forget_ended_workers()
        mappings = self._by_worker.setdefault(worker, {})
        storages = [_borrowed(mappings, loan) for loan in loans]
        for number in mappings.keys() - remembered:
            del mappings[number]
        return storages

    def keep_only(self, is_kept: Callable[[int], bool]) -> None:
        for worker in list(self._by_worker):  # in place, beside a pinning thread
            if not is_kept(worker):
                self._by_worker.pop(worker, None)


def _found_or_made(moves: tuple[Settings, ...], name: int) -> Inbox:
    return Inbox.named(name) or Inbox(moves, name)


def forget_ended_workers() -> None:
    """Unmap the slabs of workers that have ended, which would last as long as their inbox."""
    for reference in _inboxes.valuerefs():
        if inbox := reference():
            inbox.keep_only(psutil.pid_exists)


def _borrowed(mappings: dict[int, Mapping], loan: Loan) -> UntypedStorage:
    if loan.file is not None:
        with open(loan.file.detach(), "rb", buffering=0) as file:
            mappings[loan.slab] = Mapping(file.fileno())
    storage, lease = mappings[loan.slab].lease(loan.size)
    weakref.finalize(lease, _give_back, mappings[loan.slab], _Forks.count).atexit = False
    return storage


def _give_back(mapping: Mapping, forks_before: int) -> None:
    if forks_before == _Forks.count:  # or another process may still read it
        mapping.is_lent.value = False


@cache
def _watch_forks() -> None:
    def count() -> None:
        _Forks.count += 1

    def start_child() -> None:
        count()
        for inbox in _inboxes.values():  # or this child would keep their memory
            inbox.keep_only(lambda worker: False)

    # On both sides of it, since another thread may borrow in between.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=count, after_in_parent=count, after_in_child=start_child)
