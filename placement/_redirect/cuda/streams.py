"""Stand-ins for CUDA's streams and events. Where the device has none, all work is in one queue."""

from __future__ import annotations

import time
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from placement._redirect.cuda.classes import stand_in
from placement._redirect.cuda.moves import has_streams
from placement._redirect.devices import as_cuda_device, cuda_index_of, names_cuda, real_device
from placement._redirect.report import notes
from placement._redirect.target import target
from placement._stand_ins.graphs.capturing import is_capturing, refuse_a_wait

__tracebackhide__ = True


class _Event:
    """An event for a device with no streams. It synchronizes, and reads the host's clock."""

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timing = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        """Wait for the device and note the time, if timing is enabled."""
        if self._is_timing:
            target.device().synchronize()
            self._time = time.perf_counter()

    def elapsed_time(self, end_event: _Event) -> float:
        """Return the milliseconds until `end_event`, or raise unless both have recorded a time."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must have enable_timing=True, and be recorded.")
        return (end_event._time - self._time) * 1000

    def wait(self, stream: Any = None) -> None:
        """Do nothing, since work in a single queue is already in order."""

    def query(self) -> bool:
        """Wait for the device, so that the answer is always True."""
        self.synchronize()
        return True

    def synchronize(self) -> None:
        """Wait for all the current device's work, or raise during a graph capture."""
        refuse_a_wait("Asking a stream or an event")
        target.device().synchronize()


class _Stream:
    """A stream for a device that has none. Its work goes to the device's single queue."""

    cuda_stream = stream_id = device_index = 0
    device_type = 1  # the number by which torch knows CUDA

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device, self.priority = real_device("cuda" if device is None else device), priority

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record(self)
        return event

    def __enter__(self) -> _Stream:
        target.entered_streams.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        target.entered_streams.remove(self)

    def is_capturing(self) -> bool:
        return is_capturing()

    wait_stream = wait_event = _Event.wait
    query, synchronize = _Event.query, _Event.synchronize


def _make_stream(device: Any = None, priority: int = 0, **options: Any) -> Any:
    """Replace `torch.cuda.Stream`: return the vendor's stream, or a dummy if it has none."""
    if not has_streams():
        notes.change("all streams are one queue")
        return _Stream(device, priority)
    chosen = target.use(cuda_index_of(device))
    _cached_default_stream(chosen.index)
    return chosen.streams.Stream(chosen.torch_device, priority=priority, **options)


def _make_event(*arguments: Any, **options: Any) -> Any:
    """Replace `torch.cuda.Event`: return the vendor's event, or ours if it has no streams."""
    options |= zip(("enable_timing", "blocking", "interprocess"), arguments, strict=False)
    # Vendors take fewer options. `blocking` only has the host sleep as it waits, and not spin.
    needed = {name: True for name, is_on in options.items() if is_on and name != "blocking"}
    return (target.backend.module.Event if has_streams() else _Event)(**needed)


def _means_cuda(device: Any) -> bool:
    """Return True if a `device` argument means CUDA, as None does."""
    return device is None or names_cuda(as_cuda_device(device))


def make_any_event(kind: Any, device: Any = None, **options: Any) -> Any:
    """Replace `torch.Event`, with the real device in place of CUDA."""
    if _means_cuda(device) and not has_streams():
        return _Event(**options)
    return kind(real_device("cuda" if device is None else device), **options)


def make_any_stream(kind: Any, *arguments: Any, **options: Any) -> Any:
    """Replace `torch.Stream`, with the real device in place of CUDA."""
    is_new = len(arguments) < 2 and "stream_id" not in options
    if is_new and _means_cuda(arguments[0] if arguments else options.get("device")):
        return _make_stream(*arguments, **options)
    return kind(*arguments, **options)


@cache
def _cached_default_stream(index: int) -> Any:
    """Return the device's default stream, and cache it.

    If the vendor has no `default_stream`, it is the current stream before the program creates any.
    """
    module = target.backend.module
    return getattr(module, "default_stream", module.current_stream)(index)


@cache
def _only_stream() -> _Stream:
    """Return the dummy default stream of a device that has no streams."""
    return _Stream()


def default_stream(device: Any = None) -> Any:
    index = target.use(cuda_index_of(device)).index
    return _cached_default_stream(index) if has_streams() else _only_stream()


def current_stream(device: Any = None) -> Any:
    chosen = target.use(cuda_index_of(device))
    return (
        chosen.current_stream() if has_streams() else [_only_stream(), *target.entered_streams][-1]
    )


def stream(stream: Any) -> Any:
    """Replace `torch.cuda.stream`: return a context in which the stream is current."""
    if stream is None:
        return nullcontext()
    return target.backend.module.stream(stream) if has_streams() else stream


def set_stream(stream: Any) -> None:
    """Make the stream current, or do nothing if the device has no streams."""
    if has_streams():
        target.backend.module.set_stream(stream)


Stream = stand_in(
    "torch.cuda.Stream",
    _make_stream,
    lambda v: isinstance(v, (_Stream, torch.Stream)),
    priority_range=staticmethod(lambda: (0, 0)),
)
Event = stand_in("torch.cuda.Event", _make_event, lambda v: isinstance(v, (_Event, torch.Event)))
