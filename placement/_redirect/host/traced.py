"""The rules for sides, in a form that `torch.compile` traces. Importing this loads the compiler."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _device

from placement._redirect.host import missing_dtypes
from placement._redirect.host.autocast import SPARE
from placement._redirect.host.exported_calls import note_side, side_of_the_traced_node, with_side
from placement._redirect.host.nodes import IS_ON_HOST, READ_FROM, is_host_node
from placement._redirect.host.sides import GPU, HOST, gpu, side_named
from placement._redirect.operators import runs_program_code

__tracebackhide__ = True

CREATING = tuple(_device._device_constructors())
_FROM_DATA = ("as_tensor", "asarray", "tensor")
_MOVES = ("to", "type_as", "cpu", "to.device", "to.dtype_layout", "to.other", "type_as.default")
_COPIES = ("clone.default", "lift_fresh_copy.default")  # which name no device
_WITH_A_RULE = (*_MOVES, *_COPIES, *missing_dtypes.SPELLINGS, "new_tensor")
_TO_PARAMETERS = ("device", "dtype", "non_blocking", "copy", "memory_format")
# Dynamo knows these as methods, but cannot trace their Python in torch/_tensor.py.
KNOWN_AS_METHODS = (
    *("unflatten", "resize", "resize_as", "dim_order", "storage_type"),
    *("register_hook", "register_post_accumulate_grad_hook"),
)
_answers: list[bool | None] = []


def call(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Call a torch function while Dynamo traces, tracking whether its result is on host or GPU.

    A move between the two copies, and a call on host tensors gets the host's autocast.
    """
    name = getattr(function, "__name__", "")
    is_an_operator = isinstance(function, (OpOverload, OpOverloadPacket))
    if isinstance(function, CustomOpDef) or (is_an_operator and _runs_program_code(function)):
        return function(*arguments, **options)  # which `opaque_calls.py` takes care of
    if isinstance(function, OpOverload) and (noted := _side_of_the_exported_node()) is not None:
        if name in _COPIES:
            return _mark_side(function(*arguments, **options), noted)
        arguments, options = with_side(noted, arguments, options)
    return call_by_name(function, name, arguments, options)


def may_have_a_rule(name: str, options: Any) -> bool:
    """Return True if a call with this name and these keywords may choose between host and GPU."""
    return "device" in options or name in _WITH_A_RULE


def follows_a_default_device(function: Any) -> bool:
    """Return True for a factory such as `torch.ones`, while a default device is set."""
    return _device.CURRENT_DEVICE is not None and function in CREATING


def call_by_name(function: Any, name: str, arguments: Any, options: dict[str, Any]) -> Any:
    """Trace a call by the rule for sides (host or emulated GPU) that this function name has."""
    first = arguments[0] if arguments else None
    if name in _MOVES and isinstance(first, Tensor):
        return _move(function, name, first, arguments[1:], options)
    is_missing = missing_dtypes.is_missing(name, arguments, options)
    if is_missing and side_of(missing_dtypes.input_of(arguments, options)) == GPU:
        return missing_dtypes.compute(name, arguments, options)
    device = options.get("device")
    if device is None and follows_a_default_device(function):
        device = _device.CURRENT_DEVICE
    if device is None and name == "new_tensor":  # whose node may not read the tensor
        return _mark_side(function(*arguments, **options), side_of(arguments[0]))
    if (side := _side_of_a_device(device)) is not None:
        if name in _FROM_DATA and isinstance(first, Tensor):
            return _finish_move(first, function(*arguments, **_without_the_device(options)), side)
        made = function(*arguments, **{**options, "device": HOST})
        may_borrow = name in ("as_tensor", "asarray") and side == GPU  # from a NumPy array
        return _mark_side(made.clone() if may_borrow else made, side)
    is_cast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(SPARE)
    if is_cast and _are_all_on_the_host([*arguments, *options.values()]):
        dtype, is_enabled = torch.get_autocast_dtype(SPARE), torch.is_autocast_enabled(SPARE)
        with torch.autocast("cpu", dtype, is_enabled):
            return _call_unchanged(function, name, arguments, options)
    return _call_unchanged(function, name, arguments, options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_program_code(operator: Any) -> bool:
    """Return, as a compile-time constant, whether an operator has a kernel in redirected code."""
    return runs_program_code(operator)


def _call_unchanged(function: Any, name: str, arguments: Any, options: dict[str, Any]) -> Any:
    """Call a torch function with its arguments unchanged, in a way that Dynamo can trace."""
    if name in KNOWN_AS_METHODS:
        return getattr(arguments[0], name)(*arguments[1:], **options)
    return function(*arguments, **options)


def _are_all_on_the_host(arguments: Any) -> bool:
    """Return True if there are tensors among the arguments, and all of them are on the host."""
    lists = [each if isinstance(each, (list, tuple)) else [each] for each in arguments]
    tensors = [each for items in lists for each in items if isinstance(each, Tensor)]
    for tensor in tensors:
        if side_of(tensor).index is not None:
            return False
    return len(tensors) > 0


def _move(function: Any, name: str, tensor: Tensor, rest: Any, options: Any) -> Any:
    """Trace `to`, `type_as` or `cpu`, copying if it moves between the host and the emulated GPU."""
    named = options.get("device", options.get("other", options.get("tensor")))
    wanted = HOST if name == "cpu" else rest[0] if rest else named
    side = side_of(wanted) if isinstance(wanted, Tensor) else _side_of_a_device(wanted)
    if side is None:
        return function(tensor, *rest, **options)
    # Older Dynamo refuses `is_cpu` in an autograd function's backward.
    if isinstance(wanted, Tensor) or tensor.device.type != "cpu":
        return _finish_move(tensor, function(tensor, *rest, **options), side)
    by_name = {_TO_PARAMETERS[n]: rest[n] for n in range(len(rest))}
    options = _without_the_device({**by_name, **options})
    if "layout" in options or "pin_memory" in options:  # which the method does not take
        return _finish_move(tensor, torch.ops.aten.to.dtype_layout(tensor, **options), side)
    return _finish_move(tensor, tensor.to(**options), side)


def _without_the_device(options: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments without `device`, so that applying a rule twice is harmless."""
    return {name: options[name] for name in options if name != "device"}


def _finish_move(source: Any, moved: Tensor, side: torch.device) -> Any:
    """Return `moved`, as a marked clone if `source` is on the other side (host or emulated GPU)."""
    return moved if side_of(source) == side else _mark_side(moved.clone(), side)


def _mark_side(tensor: Any, side: torch.device) -> Any:
    """Mark a traced tensor's graph node as on the host or the emulated GPU, and return it."""
    is_the_hosts = side.index is None  # noqa: F841 (it is read from this frame)
    if isinstance(tensor, Tensor):
        comptime(_mark_node)
    return tensor


def _mark_node(context: Any) -> None:
    """Write the calling frame's side, host or GPU, into its tensor's node, at compile time."""
    is_the_hosts = context.get_local("is_the_hosts").as_python_constant()
    node = context.get_local("tensor").as_proxy().node
    node.meta[IS_ON_HOST] = is_the_hosts
    if context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.export:
        note_side(node, HOST if is_the_hosts else GPU, is_a_move=True)
    gpu.is_in_use |= not is_the_hosts


def side_of(tensor: Tensor) -> torch.device:
    """Return where a tensor that Dynamo is tracing is: HOST, or GPU for the emulated GPU."""
    comptime(_push_is_host)
    return HOST if _pop_is_host() else GPU


def _side_of_a_device(device: Any) -> torch.device | None:
    """Return HOST or GPU for a traced `cpu` device, which may be an `x.device`, or else None."""
    if not isinstance(device, torch.device) or device != HOST:
        return side_named(device)
    comptime(_push_is_hosts_device)
    return HOST if _pop_is_host() else GPU


def _side_of_the_exported_node() -> torch.device | None:
    """Return HOST or GPU as `torch.export` recorded it for the operator being traced, or None."""
    comptime(_push_noted_side)
    is_on_host = _pop_is_host()
    return None if is_on_host is None else HOST if is_on_host else GPU


def _push_noted_side(context: Any) -> None:
    """Queue for `_pop_is_host` whether an exported node was recorded as the host's, or None."""
    side = side_of_the_traced_node(
        context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    )
    _answers.append(None if side is None else side is HOST)


def _push_is_hosts_device(context: Any) -> None:
    """Queue for `_pop_is_host` whether the traced frame's `device` is the host, not the GPU."""
    device = context.get_local("device")._i_will_not_complain_if_bc_breaks_VariableTracker()
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    node = vars(device.realize()).get(READ_FROM)
    _answers.append(node is None or is_host_node(node, output))


def _push_is_host(context: Any) -> None:
    """Queue for `_pop_is_host` whether the traced frame's `tensor` is on the host, not the GPU."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    _answers.append(is_host_node(context.get_local("tensor").as_proxy().node, output))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _pop_is_host() -> bool | None:
    """Remove and return the last answer to "is it on the host?", as a compile-time constant."""
    return _answers.pop()
