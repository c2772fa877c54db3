"""One pass over a loader. It copies the next batches on a side stream, and uses no thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from placement._core.device import Device
from placement._move import move
from placement._move.options import Options
from placement._move.touched import TouchedTensors
from placement._prefetch.workers import forget_ended_workers

_Batch = TypeVar("_Batch")


class _Failure(list[BaseException]):
    """One error. It is taken out to be raised, since its traceback would hold whatever held it."""


class Epoch(Generic[_Batch]):
    """Like the loader's own iterator, it has a length, and goes on after an error."""

    def __init__(self, source: Iterator[_Batch], outcomes: Generator[Any]) -> None:
        self._source, self._outcomes = source, outcomes

    def __iter__(self) -> Epoch[_Batch]:
        return self

    def __next__(self) -> _Batch:
        outcome = next(self._outcomes)
        if type(outcome) is _Failure:
            raise outcome.pop()
        return outcome  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._outcomes.close()
        self._source = iter(())


def _failure(error: BaseException, source: object) -> _Failure:
    forget_ended_workers(source)
    return _Failure([error])


def one_by_one(source: Iterator[Any], target: Device, options: Options) -> Generator[Any]:
    while True:
        try:
            outcome = [move(next(source), target, options)]
        except StopIteration:
            return forget_ended_workers(source)
        except BaseException as error:
            outcome = [_failure(error, source)]
        yield outcome.pop()
        target.backend.mark_step()


class _InFlight(NamedTuple):
    batch: Any
    source: Any  # kept, since it may be device memory that the side stream is still reading
    arrived: Any  # an event
    touched: TouchedTensors


class Ahead:
    """For a device with streams."""

    def __init__(self, target: Device, options: Options, depth: int, side_stream: Any) -> None:
        self._target, self._depth, self._side = target, depth, side_stream
        self._options = options._replace(non_blocking=True)

    def outcomes(self, source: Iterator[Any]) -> Generator[Any]:
        queue: deque[_InFlight] = deque()
        held_back = _Failure()  # until the batches before it are out
        try:
            while True:
                try:
                    while not held_back and len(queue) <= self._depth:
                        if queue:
                            self._let_loader_reuse_memory(queue[-1])
                        queue.append(self._start(next(source)))
                except Exception as error:
                    held_back = _failure(error, source)
                except BaseException as error:  # Ctrl-C does not wait its turn
                    yield _failure(error, source)
                    continue
                if queue:
                    yield self._hand_over(queue.popleft())
                    self._target.backend.mark_step()
                elif isinstance(held_back[0], StopIteration):
                    return
                else:
                    yield held_back
        finally:
            while held_back:  # its traceback holds this frame, and torch's hold the error
                held_back.pop().__traceback__ = None
            del source  # so that a DataLoader's workers end even while an error is being handled
            if queue:
                with self._target.as_current():
                    self._side.synchronize()
                queue.clear()

    def _start(self, source: Any) -> _InFlight:
        streams, touched = self._target.streams, TouchedTensors()
        with self._target.as_current():
            # The loader itself may have queued work on the consumer's stream.
            self._side.wait_stream(self._target.current_stream())
            with streams.stream(self._side):
                batch = move(source, self._target, self._options, touched)
            arrived = streams.Event()
            arrived.record(self._side)
        return _InFlight(batch, source, arrived, touched)

    def _let_loader_reuse_memory(self, last: _InFlight) -> None:
        """A driver reads pinned memory late, and the loader's next batch may overwrite it."""
        with self._target.as_current():
            if not last.arrived.query() and any(
                tensor.is_cpu and tensor.is_pinned() for tensor in _dense(last.touched.sources)
            ):
                last.arrived.synchronize()

    def _hand_over(self, flight: _InFlight) -> Any:
        device = self._target.torch_device
        with self._target.as_current():
            consumer = self._target.current_stream()
            consumer.wait_event(flight.arrived)
            for tensor in _dense(flight.touched.results):
                if tensor.device == device:
                    # Or the allocator may hand it to the side stream while the step reads it.
                    tensor.record_stream(consumer)
        return flight.batch


def _dense(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    # Others cannot be recorded. They are safe on the stream that the side stream waits for.
    return (t for t in tensors if t.layout is torch.strided and not t.is_nested)
