"""Stand-ins for `to`, `cuda` and other methods that move a tensor or module, or locate it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter

from placement._redirect import steps
from placement._redirect.cuda import float64
from placement._redirect.cuda.float64 import DOUBLES, lacks_float64, move_and_narrow
from placement._redirect.cuda.pinned_marks import mark_as_pinned
from placement._redirect.devices import (
    HOST,
    DeviceClass,
    as_cuda,
    device_of,
    make_device,
    real_device,
)
from placement._redirect.rewrite import files
from placement._redirect.target import target
from placement._redirect.tracing import untraced
from placement._stand_ins.graphs.capturing import is_capturing

__tracebackhide__ = True

_METHODS = {"to": Tensor.to, "cpu": Tensor.cpu}  # the program may replace them


@untraced
def has_streams() -> bool:
    """Return True if the real device has streams.

    Without them it has no pinned memory either, and a non-blocking copy is unsafe.
    """
    return target.backend.has_streams and target.is_available() and target.device().async_is_safe


def to(owner: Any, move: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call `move`, a tensor's or module's own `to` method, with the real device for CUDA.

    float64 becomes float32 on a device that lacks it, and the copy blocks on one with no streams.
    """
    dtype: Any
    if arguments and isinstance(arguments[0], Tensor):
        device, dtype = device_of(arguments[0]), arguments[0].dtype
    else:
        device = real_device(arguments[0] if arguments else options.get("device"))
        dtype = options.get("dtype", arguments[1] if len(arguments) > 1 else None)
        if arguments:
            arguments = (device, *arguments[1:])
        elif "device" in options:
            options["device"] = device
    if files.rewriting.marks_dtypes and (place := _device_after_move(owner, device)) is not None:
        arguments, options = float64.narrow_arguments(place, arguments, options)
        dtype = float64.narrow_arguments(place, [dtype], {})[0][0]
    if not isinstance(device, (str, DeviceClass)) or not target.is_used:
        return move(*arguments, **options)
    is_positional = len(arguments) == 3 and arguments[2] is True
    lacks_a_late_copy = (options.get("non_blocking") or is_positional) and not has_streams()
    if lacks_a_late_copy and not _is_capturing_on_the_cpu():
        arguments = arguments[:2] if is_positional else arguments
        options.pop("non_blocking", None)
    if isinstance(owner, Tensor):
        moved = _move_tensor(
            owner, _bind_move(owner, "to", move, arguments, options), device, dtype
        )
        is_a_download = lacks_a_late_copy and moved is not owner and str(device) == "cpu"
        return mark_as_pinned(moved) if is_a_download else moved
    if isinstance(owner, Module) and not is_dynamo_compiling():
        return _move_module(owner, partial(move, *arguments, **options), device)
    return move(*arguments, **options)


def parse_to(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call the parser of `Module.to`, which libraries use in a `to` of their own."""
    named = arguments[0] if arguments else options.get("device")
    if type(named) not in (str, int, DeviceClass):
        return function(*arguments, **options)
    device = make_device(named)  # whose identity tells its CUDA index
    parsed = function(device, *arguments[1:], **{n: options[n] for n in options if n != "device"})
    return device, *parsed[1:]


def _is_capturing_on_the_cpu() -> bool:
    """Return True while a CUDA graph is being captured on the emulated GPU.

    The recorder must then see `non_blocking`, which is harmless on the CPU.
    """
    return target.hardware.is_emulated and not is_dynamo_compiling() and is_capturing()


def _device_after_move(owner: Any, device: Any) -> torch.device | None:
    """Return the device of a tensor or module after a `to`.

    If the call names no device, return the one that `owner` is on, or None for the CPU.
    """
    if isinstance(device, (str, DeviceClass)):
        return torch.device(device)
    parts = [*owner.parameters(), *owner.buffers()] if isinstance(owner, Module) else [owner]
    return next(
        (each.device for each in parts if isinstance(each, Tensor) and not each.is_cpu), None
    )


def to_double(owner: Any, usual: Callable[..., Any], is_complex: bool, /, **options: Any) -> Any:
    """Call a tensor's or module's `double` or `cdouble`, with 32 bits if the device lacks 64."""
    if (place := _device_after_move(owner, None)) is None or not lacks_float64(place):
        return usual(**options)
    return to(owner, owner.to, torch.complex128 if is_complex else torch.float64, **options)


def _bind_move(
    tensor: Tensor, name: str, move: Any, arguments: Any, options: Any
) -> Callable[[], Any]:
    """Bind the arguments of a tensor's `to` or `cpu`, in a form that `torch.compile` can trace."""
    if is_dynamo_compiling():
        return partial(target.hardware.call, _METHODS[name], (tensor, *arguments), options)
    return partial(move, *arguments, **options)


def _move_tensor(tensor: Tensor, move: Callable[[], Tensor], device: Any, dtype: Any) -> Tensor:
    """Move a tensor by calling `move`, or make it 32-bit there if the device lacks float64.

    A move to the CPU first runs a lazy device's pending graph.
    """
    dtype = dtype if isinstance(dtype, torch.dtype) else tensor.dtype
    if dtype in DOUBLES and isinstance(device, DeviceClass) and lacks_float64(device):
        if is_dynamo_compiling():
            return tensor.to(float64.narrow_arguments(device, [dtype], {})[0][0]).to(device)
        return move_and_narrow(tensor.to(dtype) if tensor.is_cpu else tensor, device)
    if target.has_steps and str(device) == "cpu":
        steps.before_read(tensor)
    return move()


def _move_module(module: Module, move: Callable[[], Any], device: Any) -> Any:
    """Move a module by calling `move`, narrowing float64 and keeping its `Parameter` objects."""
    parts = (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))
    tables = [part._parameters for part in parts]
    before = [(table, name, old) for table in tables for name, old in table.items()]
    if isinstance(device, DeviceClass) and lacks_float64(device):
        module._apply(lambda each: move_and_narrow(each, device) if each.dtype in DOUBLES else each)
    result = move()
    if not torch.__future__.get_overwrite_module_params_on_conversion():
        _keep_parameters(module, before)
    return result


def _keep_parameters(module: Module, before: list[tuple[Any, str, Any]]) -> None:
    """Put back the `Parameter` objects that a move has replaced, with the moved data in them.

    On some devices `Module._apply` (torch/nn/modules/module.py) makes new ones, which unties
    weights and leaves an optimizer with stale parameters.
    """
    from placement._move.parameters import give_data, renew_rnn_weights

    replaced = [
        (table, name, old, new)
        for table, name, old in before
        if type(new := table.get(name)) is Parameter and old is not None
        if new is not old and new.device != old.device
    ]
    kept: dict[int, Tensor] = {}
    for table, name, old, new in replaced:
        if id(old) not in kept:
            kept[id(old)] = old if give_data(old, new.data) else new
            kept[id(old)].grad = new.grad
        table[name] = kept[id(old)]
    if replaced:
        renew_rnn_weights(module.modules())


def cuda(
    owner: Any,
    move: Callable[..., Any],
    /,
    device: Any = None,
    non_blocking: bool = False,
    **options: Any,
) -> Any:
    """Replace a tensor's or module's `cuda`: move it to the real device with `move`, its `to`."""
    if non_blocking:
        options["non_blocking"] = True
    return to(owner, move, "cuda" if device is None else device, **options)


def cpu(owner: Any, move: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Move a tensor or module to the host with `move`, its own `cpu` method.

    A module keeps its `Parameter` objects.
    """
    if not target.is_used or (isinstance(owner, Module) and is_dynamo_compiling()):
        return move(*arguments, **options)
    if isinstance(owner, Tensor):
        return _move_tensor(owner, _bind_move(owner, "cpu", move, arguments, options), HOST, None)
    return _move_module(owner, partial(move, *arguments, **options), HOST)


def numpy(tensor: Tensor, *, force: bool = False) -> Any:
    """Replace `Tensor.numpy`, so that `force=True` copies a device tensor to the host first."""
    return (cpu(tensor, tensor.cpu) if force else tensor).numpy(force=force)


def get_device(input: Any) -> Any:
    """Replace `get_device`: return the CUDA index of a tensor's or storage's device."""
    is_redirected, index = as_cuda(device_of(input))
    return (index or 0) if is_redirected else input.get_device()


def record_stream(tensor: Tensor, stream: Any) -> None:
    """Call `Tensor.record_stream`, or do nothing if the device has no streams."""
    if has_streams():
        tensor.record_stream(stream)
