"""Makes the `Work` handles of gloo's collectives behave as NCCL's do.

NCCL's can be polled, waited for twice or dropped. gloo's sends and receives hang on each of these.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from placement._redirect.patches import patch

__tracebackhide__ = True

_AS_LONG_AS_IT_IS_POLLED = timedelta(days=365)  # at a timeout, gloo closes the connection
_outcomes = WeakKeyDictionary[Any, "Future[Any] | None"]()  # None until a wait has begun
_not_waited_for = deque[Any](maxlen=1024)  # gloo cancels a transfer whose handle is freed
_this_thread = threading.local()
_unfinished: set[Any] = set()  # C++ does not keep a work's Python half alive


def start() -> None:
    """Patch `Work`, for the handles that this module has noted."""
    patch(dist.Work, "is_completed", _is_completed)
    patch(dist.Work, "wait", _wait)


def note_a_transfer(work: Any) -> None:
    """Note the handle of a send or a receive, which is about to be returned to the program."""
    _outcomes[work] = None
    _not_waited_for.append(work)


def completed(outputs: Any) -> Any:
    """Return a handle that is already complete, and whose future holds these outputs."""
    future = torch.futures.Future[Any]()
    future.set_result(tree_leaves(outputs))
    work = vars(torch._C._distributed_c10d)["_create_work_from_future"](future)
    _this_thread.latest = work  # only while it lives does torch hand out this same object
    _settle(work, True)
    return work


def _settle(work: Any, result: Any) -> None:
    """Record that a handle has been waited for, with this result."""
    _outcomes[work] = outcome = Future[Any]()
    outcome.set_result(result)
    if work in _not_waited_for:
        _not_waited_for.remove(work)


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
    wait = vars(dist.Work.wait)["__wrapped__"]
    try:
        outcome.set_result(wait(work, _AS_LONG_AS_IT_IS_POLLED))
    except RuntimeError as error:
        outcome.set_exception(error)


def _wait(wait: Any, work: Any, timeout: timedelta = timedelta()) -> Any:
    """Wait for a collective, or for a noted one take the outcome of an earlier wait."""
    if work not in _outcomes:
        return wait(work, timeout)
    outcome = _outcomes[work]
    if outcome and not futures.wait([outcome], timeout.total_seconds() or None).done:
        raise RuntimeError(f"Timed out waiting {timeout} for a send or a receive to complete.")
    _settle(work, result := outcome.result() if outcome else wait(work, timeout))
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
