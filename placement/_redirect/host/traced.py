"""The rules of the sides, as `torch.compile` traces them. Importing this loads the compiler."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.utils import _device

from placement._redirect.host.autocast import SPARE
from placement._redirect.host.nodes import IS_HOSTS, is_hosts
from placement._redirect.host.sides import CARD, HOST, card, side_named

__tracebackhide__ = True

_CREATING = tuple(_device._device_constructors())
_FROM_DATA = ("as_tensor", "asarray", "tensor")
_OF_TO = ("device", "dtype", "non_blocking", "copy")
_answers: list[bool] = []


def call(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    first = arguments[0] if arguments else None
    if name in ("to", "type_as", "cpu") and isinstance(first, Tensor):
        return _move(function, name, first, arguments[1:], options)
    device = options.get("device")
    if device is None and _device.CURRENT_DEVICE is not None and function in _CREATING:
        device = _device.CURRENT_DEVICE
    if (side := side_named(device)) is not None:
        if name in _FROM_DATA and isinstance(first, Tensor):
            return _crossed(first, function(*arguments, **_without_the_device(options)), side)
        return _marked(function(*arguments, **{**options, "device": HOST}), side)
    is_cast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(SPARE)
    if is_cast and _are_all_the_hosts(arguments):
        dtype, is_enabled = torch.get_autocast_dtype(SPARE), torch.is_autocast_enabled(SPARE)
        with torch.autocast("cpu", dtype, is_enabled):
            return _as_written(function, arguments, options)
    return _as_written(function, arguments, options)


def _as_written(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    if getattr(function, "__name__", "") == "unflatten":  # its `super()` is not traced
        return arguments[0].unflatten(*arguments[1:], **options)
    return function(*arguments, **options)


def _are_all_the_hosts(arguments: Any) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    for tensor in tensors:
        if side_of(tensor).index is not None:
            return False
    return len(tensors) > 0


def _move(function: Any, name: str, tensor: Tensor, rest: Any, options: Any) -> Any:
    wanted = HOST if name == "cpu" else rest[0] if rest else options.get("device")
    side = side_of(wanted) if isinstance(wanted, Tensor) else side_named(wanted)
    if side is None:
        return function(tensor, *rest, **options)
    if isinstance(wanted, Tensor) or not tensor.is_cpu:
        return _crossed(tensor, function(tensor, *rest, **options), side)
    by_name = {_OF_TO[n]: rest[n] for n in range(len(rest))}
    return _crossed(tensor, tensor.to(**_without_the_device({**by_name, **options})), side)


def _without_the_device(options: dict[str, Any]) -> dict[str, Any]:
    """So that it does no harm if the hooks and the mode both apply a rule."""
    return {name: options[name] for name in options if name != "device"}


def _crossed(source: Any, moved: Tensor, side: torch.device) -> Any:
    return moved if side_of(source) == side else _marked(moved.clone(), side)


def _marked(tensor: Any, side: torch.device) -> Any:
    is_the_hosts = side.index is None  # noqa: F841 (it is read from this frame)
    if isinstance(tensor, Tensor):
        comptime(_mark)
    return tensor


def _mark(context: Any) -> None:
    is_the_hosts = context.get_local("is_the_hosts").as_python_constant()
    context.get_local("tensor").as_proxy().node.meta[IS_HOSTS] = is_the_hosts
    card.is_in_use |= not is_the_hosts


def side_of(tensor: Tensor) -> torch.device:
    comptime(_ask)
    return HOST if _answer() else CARD


def _ask(context: Any) -> None:
    root = (
        context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.root_tracer.graph
    )
    _answers.append(is_hosts(context.get_local("tensor").as_proxy().node, root))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer() -> bool:
    return _answers.pop()
