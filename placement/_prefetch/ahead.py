"""Copies the workers' finished batches to the device on a side stream, while the loop runs.

Only such a batch can be copied early with no risk: nothing else holds it, so nothing changes it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from placement._core.device import Device
from placement._move import move
from placement._move.touched import TouchedTensors, dense
from placement._prefetch.arrivals import upcoming
from placement._prefetch.settings import Settings

# One for all epochs, since the allocator caches memory by stream.
_side_streams: WeakKeyDictionary[Device, Any] = WeakKeyDictionary()


class _Copy(NamedTuple):
    source: Any
    batch: Any
    tensors: list[torch.Tensor]
    arrived: Any  # an event
    modes: tuple[bool, bool]


class ReadAhead:
    """For one epoch of a `DataLoader` with workers, on a device with streams."""

    def __init__(self, iterator: Iterator[Any], target: Device, settings: Settings) -> None:
        self._iterator, self._target, self._depth = iterator, target, settings.depth
        self._options = settings.options._replace(non_blocking=True)
        self._copies: dict[int, _Copy | None] = {}  # by the batch's number
        if target not in _side_streams:
            with target.as_current():
                _side_streams[target] = target.streams.Stream(device=target.torch_device)
        self._side = _side_streams[target]

    def hand_over(self, source: Any) -> Any:
        """Return the batch that the loader has just given, moved, and start on the next ones."""
        batch = self._moved(source)
        sources = upcoming(self._iterator, self._depth)
        self._copies = {n: copy for n, copy in self._copies.items() if n in sources}
        for number, each in sources.items():
            if number not in self._copies:
                self._copies[number] = self._start(each)
        return batch

    def _moved(self, source: Any) -> Any:
        for number, copy in self._copies.items():
            if copy and copy.source is source and copy.modes == _autograd_modes():
                del self._copies[number]
                return self._wait_for(copy)
        return move(source, self._target, self._options)

    def _start(self, source: Any) -> _Copy | None:
        """Return None for a batch that has to be moved in its turn."""
        streams, touched = self._target.streams, TouchedTensors(is_early=True)
        with self._target.as_current():
            # Memory that could not be recorded is free only once the loop's stream is past it.
            self._side.wait_stream(self._target.current_stream())
            try:
                with streams.stream(self._side):
                    batch = move(source, self._target, self._options, touched)
            except Exception:  # memory may be free by then, and a true error comes again
                return None
            arrived = streams.Event()
            arrived.record(self._side)
        # Such memory may be the dataset's own, to which the loop can still write.
        if any(not tensor.is_cpu or tensor.is_shared() for tensor in dense(touched.sources)):
            arrived.synchronize()
            return None
        return _Copy(source, batch, touched.results, arrived, _autograd_modes())

    def _wait_for(self, copy: _Copy) -> Any:
        with self._target.as_current():
            consumer = self._target.current_stream()
            consumer.wait_event(copy.arrived)
            for tensor in dense(copy.tensors):
                if tensor.device == self._target.torch_device:
                    # Or the allocator may hand it to the side stream while the step reads it.
                    tensor.record_stream(consumer)
        return copy.batch


def _autograd_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()
