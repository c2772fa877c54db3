"""Makes the `Work` handles of gloo's collectives behave as NCCL's do.

NCCL's can be polled, and waited for twice. gloo's sends and receives hang on both.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from placement._redirect.patches import patch

__tracebackhide__ = True

_outcomes = WeakKeyDictionary[Any, "Future[Any] | None"]()  # None until a wait has begun
_this_thread = threading.local()
_unfinished: set[Any] = set()  # C++ does not keep a work's Python half alive


def start() -> None:
    """Patch `Work`, so that the handles that this module has noted can be polled."""
    patch(dist.Work, "is_completed", _is_completed)
    patch(dist.Work, "wait", _wait)


def note(work: Any, outcome: Future[Any] | None = None) -> Any:
    """Note a handle that is about to be returned to the program, and return it."""
    _outcomes[work] = outcome
    _this_thread.latest = work  # only while it lives does torch hand out this same object
    return work


def completed(outputs: Any) -> Any:
    """Return a handle that is already complete, and whose future holds these outputs."""
    future, outcome = torch.futures.Future[Any](), Future[Any]()
    future.set_result(tree_leaves(outputs))
    outcome.set_result(True)
    return note(vars(torch._C._distributed_c10d)["_create_work_from_future"](future), outcome)


def _is_completed(ask: Any, work: Any) -> bool:
    """Return True if a collective has ended. A noted one is waited for in the background."""
    if work not in _outcomes:
        return bool(ask(work))
    if (outcome := _outcomes[work]) is None:
        outcome = _outcomes[work] = Future()
        threading.Thread(target=_wait_into, args=(outcome, work), daemon=True).start()
    return outcome.done()


def _wait_into(outcome: Future[Any], work: Any) -> None:
    """Wait for a handle with torch's own method, and put the result or the error in `outcome`."""
    try:
        outcome.set_result(dist.Work.wait.__wrapped__(work))  # type: ignore[attr-defined]
    except RuntimeError as error:
        outcome.set_exception(error)


def _wait(wait: Any, work: Any, *arguments: Any, **options: Any) -> Any:
    """Wait for a collective, or for a noted one take the outcome of an earlier wait."""
    if (outcome := _outcomes.get(work)) is not None:
        return outcome.result()
    result = wait(work, *arguments, **options)
    if work in _outcomes:
        _outcomes[work] = outcome = Future()
        outcome.set_result(result)
    return result


class Receiving(dist.Work):
    """A receive on the host, which copies the data to the device when it is found complete."""

    def __init__(self, work: Any, copy_back: Callable[[], None]) -> None:
        """Wrap a receive that is pending on the host, and keep this object alive until `wait`."""
        super().__init__()
        self._work, self._copy_back = work, copy_back
        _unfinished.add(self)

    def wait(self, timeout: Any = None) -> bool:
        """Wait for the data to arrive on the host, and copy it to the device."""
        if self in _unfinished:
            self._work.wait()
            self._copy_back()
            _unfinished.remove(self)
        return True

    def is_completed(self) -> bool:
        return bool(self._work.is_completed() and self.wait())

    def _source_rank(self) -> int:
        return int(self._work._source_rank())
