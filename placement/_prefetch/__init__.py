"""Copies the next batches on a side stream while the current step runs. Uses no thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from placement._core.device import Device
from placement._core.render import quoted
from placement._move import move
from placement._move.options import Options, checked_options
from placement._move.touched import TouchedTensors
from placement._select.chooser import global_chooser
from placement._select.ids import UNSET, DeviceId, either

_Batch = TypeVar("_Batch")


def prefetch(
    batches: Iterable[_Batch],
    device_id: DeviceId = None,
    *,
    depth: int = 2,
    dtype: torch.dtype | None = None,
    skip_keys: str | Iterable[Any] = (),
    arrays: bool = False,
    keep_dtype: str | Iterable[Any] = (),
    device: DeviceId = UNSET,
) -> _Prefetcher[_Batch]:
    """Yield the same batches on a device, with the next `depth` of them already on their way.

    A `DataLoader`'s workers send their small tensors together, which is many times faster. The
    loader advances on the caller's thread, and its attributes are passed on. The other options
    are as in `to_device`.
    """
    if isinstance(depth, bool) or not isinstance(depth, int):
        raise TypeError(f"depth is a whole number of batches, not {depth!r}.")
    if depth < 1:
        raise ValueError(f"depth={depth} would fetch nothing ahead. Use 1 or more.")
    if not (hasattr(type(batches), "__iter__") or hasattr(type(batches), "__getitem__")):
        raise TypeError(f"prefetch takes a loader or another iterable, not {quoted(batches)}.")
    device_id = either(device_id, device)
    target = global_chooser.device(device_id)
    options = checked_options(target, dtype, False, skip_keys, keep_dtype, arrays)
    return _Prefetcher(batches, device_id, target, depth, options)


class _InFlight(NamedTuple):
    batch: Any
    source: Any  # kept, since it may be device memory that the side stream is still reading
    arrived: Any  # an event
    touched: TouchedTensors


class _Prefetcher(Generic[_Batch]):
    def __init__(
        self,
        batches: Iterable[_Batch],
        device_id: DeviceId,
        target: Device,
        depth: int,
        options: Options,
    ) -> None:
        self._batches, self._target, self._depth = batches, target, depth
        self._device_id, self._options = device_id, options
        # One for all epochs, because the allocator caches memory by stream.
        self._side_stream: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(
                f"prefetch has no {name}: its loader is ahead of the loop, so a saved position "
                "would skip batches. To resume exactly, iterate the loader and call to_device."
            )
        if name.startswith("_"):
            raise AttributeError(f"The result of prefetch has no attribute {name!r}.")
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._batches) if hasattr(self._batches, "__len__") else True

    def __iter__(self) -> Iterator[_Batch]:
        from placement._prefetch.workers import iterate

        # Not when it is made, since a program may fork in between.
        self._target.backend.refuse_if_forked()
        global_chooser.start(self._target.backend)
        if self._target.is_gone:
            self._target = global_chooser.destination(self._device_id)
        source = iterate(self._batches)
        return self._ahead(source) if self._target.streams else self._one_by_one(source)

    def _one_by_one(self, source: Iterator[_Batch]) -> Iterator[_Batch]:
        for batch in source:
            yield move(batch, self._target, self._options)
            self._target.backend.mark_step()

    def _ahead(self, source: Iterator[_Batch]) -> Iterator[_Batch]:
        if self._side_stream is None:
            with self._target.as_current():
                self._side_stream = self._target.streams.Stream(device=self._target.torch_device)
        queue: deque[_InFlight] = deque()
        ending: list[Exception] = []  # held back until the batches before it are out
        try:
            while True:
                while not ending and len(queue) <= self._depth:
                    if queue:
                        with self._target.as_current():
                            self._let_loader_reuse_memory(queue[-1])
                    try:
                        queue.append(self._start(next(source)))
                    except Exception as error:
                        ending.append(error)
                if queue:
                    yield self._hand_over(queue.popleft())
                    self._target.backend.mark_step()
                elif isinstance(ending[0], StopIteration):
                    return
                else:
                    raise ending.pop()
        finally:
            ending.clear()  # its traceback holds this frame
            del source  # so that a DataLoader's workers end even while an error is being handled
            if queue:
                with self._target.as_current():
                    self._side_stream.synchronize()
                queue.clear()

    def _start(self, source: _Batch) -> _InFlight:
        streams, side, touched = self._target.streams, self._side_stream, TouchedTensors()
        with self._target.as_current():
            # The loader itself may have queued work on the consumer's stream.
            side.wait_stream(self._target.current_stream())
            with streams.stream(side):
                batch = move(
                    source, self._target, self._options._replace(non_blocking=True), touched
                )
            arrived = streams.Event()
            arrived.record(side)
        return _InFlight(batch, source, arrived, touched)

    def _let_loader_reuse_memory(self, last: _InFlight) -> None:
        """A driver reads pinned memory late, and the loader's next batch may overwrite it."""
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
