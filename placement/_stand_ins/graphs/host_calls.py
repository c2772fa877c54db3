"""Tells host calls from device calls during a capture, at the level of torch functions.

With the CPU as the device, operators show neither which side a tensor is on nor a copy between the
sides.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from placement._core.mode_calls import real_call
from placement._stand_ins.graphs.capturing import refuse_a_wait
from placement._stand_ins.graphs.recorder import Recorder
from placement._stand_ins.graphs.steps import tensors_in

_READING = ("tolist", "numpy", "__array__", "__repr__", "__format__")
_COPYING = ("to", "cpu", "cuda", "type", "type_as", "tensor", "as_tensor", "asarray")


class HostCalls(TorchFunctionMode):
    """A function mode that keeps host calls out of a capture, and rejects blocking copies."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Run one call, and keep it out of the graph if it used only CPU tensors.

        Raise if it would make the host wait for the device.
        """
        function, options = real_call(function, arguments, options, sys._getframe(1))
        options, name, recorder = options or {}, getattr(function, "__name__", ""), self._recorder
        is_the_devices = _any_is_cuda((arguments, options))
        if is_the_devices and name in _READING:
            refuse_a_wait(f"Tensor.{name}")
        counts = len(recorder.steps), len(recorder.generator_states)
        # Only on the CPU does `one_hot` read the values, to check them.
        is_told = name == "one_hot" and [*arguments[1:], *options.values(), -1][0] != -1
        recorder.allows_waits = is_told or not is_the_devices
        try:
            result = function(*arguments, **options)
        finally:
            recorder.allows_waits = False
        is_late = options.get("non_blocking") or any(each is True for each in arguments[2:4])
        is_a_late_download = is_the_devices and name == "to" and is_late  # CUDA pins its result
        if not is_the_devices and not _any_is_cuda(result):
            del recorder.steps[counts[0] :], recorder.generator_states[counts[1] :]
        elif name in ("copy_", "new_tensor"):
            _check_a_copy([*arguments, *options.values()][1], result, name)
        elif name in _COPYING and isinstance(result, Tensor) and not is_a_late_download:
            _check_a_copy([*arguments, *options.values()][0], result, name)
        return result


def _any_is_cuda(values: Any) -> bool:
    return any(each.is_cuda for each in tensors_in(values))


def _check_a_copy(source: Any, result: Tensor, name: str) -> None:
    """Raise if a captured copy goes between the device and host memory that is not pinned."""
    is_from_the_device = isinstance(source, Tensor) and source.is_cuda
    on_the_host = result if is_from_the_device else source
    is_pinned = (
        isinstance(on_the_host, Tensor) and not on_the_host.is_cuda and on_the_host.is_pinned()
    )
    if is_from_the_device != result.is_cuda and not is_pinned:
        refuse_a_wait(f"A copy by `{name}`, to or from memory that is not pinned,")
