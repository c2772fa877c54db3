"""The main process's side of the workers' slabs."""

from __future__ import annotations

import os
import uuid
import weakref
from functools import cache

from torch import UntypedStorage

from placement._prefetch.slabs import Loan, Mapping

_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()


class _Forks:
    count = 0


class Inbox:
    """For the workers of one iterator, which keeps it alive. A batch keeps its own slabs mapped."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().int
        self._by_worker: dict[int, dict[int, Mapping]] = {}
        _inboxes[self.name] = self
        _watch_forks()

    @staticmethod
    def named(name: int) -> Inbox | None:
        return _inboxes.get(name)

    def borrow(self, worker: int, loans: list[Loan], remembered: list[int]) -> list[UntypedStorage]:
        mappings = self._by_worker.setdefault(worker, {})
        storages = [_borrowed(mappings, loan) for loan in loans]
        for number in mappings.keys() - remembered:
            del mappings[number]
        return storages

    def keep_only(self, workers: set[int]) -> None:
        for worker in set(self._by_worker) - workers:  # in place, beside a pinning thread
            self._by_worker.pop(worker, None)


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
            inbox.keep_only(set())

    # On both sides of it, since another thread may borrow in between.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=count, after_in_parent=count, after_in_child=start_child)
