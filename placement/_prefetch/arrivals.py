"""Looks at the batches that a `DataLoader`'s workers have finished, and leaves them in their queue.

Asking the iterator for them would also advance the sampler, and give the workers more to do.
That shows: in a sampler that learns from the loop, in a saved position, and in the random numbers
of the epoch after one that was left early.
"""

from __future__ import annotations

from collections import deque
from queue import Empty
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data._utils.worker import _IterableDatasetStopIteration
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

_NO_BATCHES = (ExceptionWrapper, _IterableDatasetStopIteration)


def can_be_watched(iterator: object) -> bool:
    """Return True for torch's own iterator over workers. A subclass may queue something else."""
    needed = {"_data_queue", "_task_info", "_rcvd_idx"}
    return type(iterator) is _MultiProcessingDataLoaderIter and needed <= vars(iterator).keys()


def upcoming(iterator: Any, count: int) -> dict[int, Any]:
    """Return those of the next `count` batches that have arrived, by number. It never waits."""
    if not isinstance(iterator._data_queue, _OpenQueue):
        iterator._data_queue = _OpenQueue(iterator._data_queue)
    # torch keeps a batch that came before its turn beside the number of its worker.
    arrived = {number: task[1] for number, task in iterator._task_info.items() if len(task) == 2}
    arrived.update(iterator._data_queue.contents())
    wanted = range(iterator._rcvd_idx, iterator._rcvd_idx + count)
    return {n: arrived[n] for n in wanted if n in arrived and type(arrived[n]) not in _NO_BATCHES}


class _OpenQueue:
    """A queue whose contents can be seen before they are taken."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._waiting: deque[tuple[int, Any] | Exception] = deque()

    def get(self, timeout: float | None = None) -> Any:
        if not self._waiting:
            return self._queue.get(timeout=timeout)
        if isinstance(self._waiting[0], Exception):
            raise self._waiting.popleft()  # type: ignore[misc]
        return self._waiting.popleft()

    def contents(self) -> list[tuple[int, Any]]:
        try:
            while True:
                self._waiting.append(self._queue.get_nowait())
        except Empty:
            pass
        except Exception as error:  # it is raised in its turn
            self._waiting.append(error.with_traceback(None))
        return [item for item in self._waiting if isinstance(item, tuple)]
