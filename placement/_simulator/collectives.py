"""Collectives on simulated tensors: gloo's, on the same bytes.

Each has finished when its call returns, except a send or a receive, which would then deadlock.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from placement._simulator import native
from placement._simulator.operators import borrow, having

# Is given a collective's name, group, tensors and options. It may raise, or change the options.
Check = Callable[[str, dist.ProcessGroup, list[Tensor], list[Any]], None]

_SPARE_KEY = torch._C.DispatchKey.PrivateUse3
# NCCL counts their elements, where gloo would compare their shapes.
_OF_FLAT_BUFFERS = (
    *("_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)


def register(key: str, served_as: str, check: Check = lambda *_: None) -> None:
    """A group's backend for the dispatch key `served_as` does the work."""
    for operator in having("CPU"):
        space, _, name = operator.partition("::")
        if operator == "c10d::check_for_nan":
            borrow(operator, key)
        elif space == "c10d" and name != "monitored_barrier_":
            native.call("keep_kernel", operator, served_as, _SPARE_KEY.name)
            native.give_kernel(operator, key, partial(_run, name, check))


def _run(name: str, check: Check, keys: object, *arguments: Any) -> Any:
    """The arguments are tensors, then the group, then options."""
    place = next(n for n, each in enumerate(arguments) if isinstance(each, torch.ScriptObject))
    group, options = dist.ProcessGroup.unbox(arguments[place]), list(arguments[place + 1 :])
    check(name, group, _tensors(arguments), options)
    buffers = _each(partial(native.call, "on_host"), arguments[:place])
    if "reduce" not in name:  # gloo knows no float8
        buffers = _each(
            lambda each: each.view(torch.uint8) if each.itemsize == 1 else each, buffers
        )
    if name == "recv_any_source_":
        return _start(name, buffers, group, *options)
    if name in ("send", "recv_"):
        # A GPU's later writes are queued behind a send, so they must not reach it.
        buffers = _each(Tensor.clone, buffers) if name == "send" else buffers
        return native.call("background_work", _start(name, buffers, group, *options))
    if name in _OF_FLAT_BUFFERS:
        buffers = _each(lambda each: each.view(-1) if each.is_contiguous() else each, buffers)
    if name == "allgather_":
        all_gather(group, buffers[0][0], buffers[1][0])
    elif name == "alltoall_":
        _all_to_all(group, *buffers)
    elif "reduce" in name:
        _reduce(name, buffers, group, *options)
    else:
        _finish(name, buffers, group, *options)
    work = native.call("finished_work", _tensors(arguments[0]))
    returns_outputs = len(_operator(name)._schema.returns) > 1
    return (arguments[0], work) if returns_outputs else work


def _operator(name: str) -> Any:
    return getattr(torch.ops.c10d, name).default


def _start(name: str, buffers: Any, group: dist.ProcessGroup, *options: Any) -> Any:
    """Gives gloo's work. This way of calling lets go of the GIL, which gloo's threads may need."""
    result = _operator(name)._op_dk(_SPARE_KEY, *buffers, group.boxed(), *options)
    return tree_leaves(result)[-1]


def _finish(name: str, buffers: Any, group: dist.ProcessGroup, *options: Any) -> None:
    dist.Work.unbox(_start(name, buffers, group, *options)).wait()


def _tensors(thing: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(thing) if isinstance(leaf, Tensor)]


def _each(change: Callable[[Tensor], Tensor], thing: Any) -> Any:
    return tree_map_only(Tensor, change, thing)


def _reduce(name: str, buffers: Any, group: dist.ProcessGroup, how: Any, *options: Any) -> None:
    """`buffers` is the outputs and the inputs, or the tensors that are both."""
    if name == "reduce_" and options[0] != group.rank():  # gloo scribbles on every rank's
        buffers = _each(Tensor.clone, buffers)
    how, factor, is_average = native.call("plain_reduction", how)
    number = None
    if factor is not None:
        number = (factor if factor.is_cpu else native.call("on_host", factor)).item()
    elif is_average and _tensors(buffers)[0].is_floating_point():
        number = 1 / group.size()  # first, as NCCL does, or float16 could overflow
    if number is not None:
        scale = Tensor.mul if len(buffers) > 1 else Tensor.mul_
        buffers = (*buffers[:-1], _each(lambda each: scale(each, number), buffers[-1]))
    _finish(name, buffers, group, how, *options)
    for output in _tensors(buffers[0]):
        if output.dtype is torch.bool:  # gloo adds them as bytes
            output.view(torch.uint8).clamp_(max=1)
        elif is_average and number is None:
            output.div_(group.size(), rounding_mode="trunc")


def _all_to_all(group: dist.ProcessGroup, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """As bytes, since gloo's own wants one size from every rank, and NCCL's does not."""
    if not len(outputs) == len(inputs) == group.size():
        raise ValueError(f"A list of {len(outputs)} tensors cannot serve {group.size()} ranks.")
    if len({tensor.dtype for tensor in (*outputs, *inputs)}) > 1:
        raise TypeError("The tensors of a collective must have one dtype.")
    sizes, sent_sizes = ([tensor.nbytes for tensor in each] for each in (outputs, inputs))
    if sizes[group.rank()] != sent_sizes[group.rank()]:
        raise ValueError("This rank's own place in the output list must have its input's size.")
    sent = torch.cat([tensor.flatten() for tensor in inputs]).view(torch.uint8)
    received = sent.new_empty(sum(sizes))
    _finish("alltoall_base_", (received, sent), group, sizes, sent_sizes)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view(output.dtype).view(output.shape))


def all_gather(group: dist.ProcessGroup, outputs: list[Tensor], mine: Tensor) -> None:
    """Of tensors on the host."""
    _all_to_all(group, outputs, [mine] * group.size())
