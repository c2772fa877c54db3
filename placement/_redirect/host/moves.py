"""Moves a tensor between the host and the emulated GPU, which to torch are both the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from placement._redirect.host import gradients, proxies
from placement._redirect.host.copies import move_the_offsets
from placement._redirect.host.exported_calls import side_of_the_running_node, with_side
from placement._redirect.host.sides import (
    HOST,
    HOST_BY_INDEX,
    mark_side,
    side_named,
    side_of,
    storage_of,
)
from placement._redirect.host.wrappers import parts_of

__tracebackhide__ = True


def to_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call `Tensor.to` or `type_as`, copying if it moves between the host and the emulated GPU."""
    tensor, *rest = arguments
    wanted = rest[0] if rest else options.get("device", options.get("other", options.get("tensor")))
    if not isinstance(tensor, Tensor):
        return function(*arguments, **options)
    if isinstance(wanted, Tensor):
        side = side_of(wanted)
    elif (named := side_named(wanted)) is None:
        side = side_of(tensor)
    else:  # torch copies for any index, which is right only if the program gave one for the host
        side = named
        has_an_index = wanted is HOST_BY_INDEX or (side is HOST and torch.device(wanted).index)
        told = torch.device("cpu", 1) if has_an_index else device_for_torch(side)
        rest, options = ([told, *rest[1:]], options) if rest else ([], {**options, "device": told})
    return finish_move(tensor, function(_to_be_moved(tensor, side), *rest, **options), side)


def parse_to_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Parse the arguments of `Module.to`. A tensor among them names its side, host or GPU."""
    device, *rest = function(*arguments, **options)
    like = arguments[0] if arguments else options.get("tensor")
    return (side_of(like) if isinstance(like, Tensor) and like.is_cpu else device, *rest)


def cpu_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call `Tensor.cpu`, copying if the tensor is on the emulated GPU."""
    tensor, *rest = arguments
    return finish_move(tensor, function(_to_be_moved(tensor, HOST), *rest, **options), HOST)


def aten_to_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call ATen's `to` or `type_as`, copying if it moves between the host and the emulated GPU.

    A call on a fake tensor, or one that a dispatch mode forwards, runs unchanged.
    """
    if not arguments or is_fake(arguments[0]) or is_passed_on_by_a_dispatch_mode():
        return function(*arguments, **options)
    if side := side_of_the_running_node():
        arguments, options = with_side(side, arguments, options)
    return to_rule(function, arguments, options)


def finish_move(source: Tensor, moved: Tensor, side: torch.device) -> Tensor:
    """Finish a move between the host and the emulated GPU: copy if the side changes, and mark.

    `moved` is what torch returned for `source`. It may be the same memory, since to torch both
    sides are the CPU.
    """
    if not isinstance(moved, Tensor) or not moved.is_cpu:
        return moved
    origin = side_of(source)
    if origin is not side and (moved is source or storage_of(moved) is storage_of(source)):
        moved = torch._C.TensorBase.to(moved, copy=True)  # a subclass's own `to` may take less
    if moved is not source:
        moved = proxies.record_a_move(moved, origin, side)
    if origin is not side:
        if moved.layout is torch.jagged:
            move_the_offsets(moved, side)
        elif type(moved) is not Tensor:
            _move_the_parts(moved, source, side)
        if moved.grad_fn is not None:
            gradients.note_a_move(moved.grad_fn, origin)
    mark_side(moved, side)
    return moved


def _move_the_parts(moved: Tensor, source: Tensor, side: torch.device) -> None:
    """Put the tensors inside a moved wrapper on its side (host or GPU), apart from the source's.

    The subclass has moved them with our mode off, and so may have kept the same memory.
    """
    before = parts_of(source)
    for name, part in parts_of(moved).items() if moved is not source else ():
        if name in before and side_of(before[name]) is not side:
            held_as = [key for key, each in getattr(moved, "__dict__", {}).items() if each is part]
            there = finish_move(before[name], part, side)
            for key in held_as or [name]:  # which may be a property
                setattr(moved, key, there)


def _to_be_moved(tensor: Tensor, side: torch.device) -> Tensor:
    """Return the tensor, or a copy if a trace is about to record its move between host and GPU.

    torch's move may return its input, whose later uses the trace would then take as moved.
    """
    is_faked = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    is_traced = is_faked or torch._C._is_tracing() or isinstance(tensor, FakeTensor)
    return tensor.clone() if is_traced and side_of(tensor) is not side else tensor


def device_for_torch(side: torch.device) -> torch.device:
    """Return plain `cpu` for the host or the emulated GPU, but during a JIT trace, `side`."""
    return side if torch._C._is_tracing() else HOST


def is_passed_on_by_a_dispatch_mode() -> bool:
    """Return True if a dispatch mode is forwarding this operator, during the backward pass.

    Only there does our mode see such calls. Their `cpu` comes from torch, and names no side.
    """
    is_below_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.AutogradFunctionality
    )
    return is_below_autograd and torch._C._current_graph_task_id() != -1
