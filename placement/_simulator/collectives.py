"""Runs collectives on simulated tensors, by giving gloo CPU aliases of their memory.

A collective has finished when its call returns. Sends and receives finish in the background, since
blocking there could deadlock. For race detection each runs on its process group's own stream, as on
a GPU.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from placement._core import like_nccl
from placement._core.like_nccl import POINT_TO_POINT, tensors_in
from placement._simulator import agreement, deadlocks, native
from placement._simulator.operators import borrow, with_kernel_for

# Takes a collective's name, group, buffers and options. It may raise, or change the options.
Check = Callable[[str, dist.ProcessGroup, Any, list[Any]], None]

_SPARE_KEY = torch._C.DispatchKey.PrivateUse3

# Held so that gloo's threads never free a Work's tensors. They would make a Python thread state for
# that, and on Python 3.11 a loader's worker that is forked meanwhile hangs on that lock for ever.
_latest_works = deque[Any](maxlen=8)


class Backend(NamedTuple):
    """Hooks that make gloo behave like the backend that it stands in for, such as NCCL."""

    is_its_group: Callable[[Any], bool] = lambda group: True
    check: Check = lambda *_: None  # before a rank waits for the others
    connect: Check = lambda *_: None  # once all are in the same collective
    view_buffers: Callable[..., Any] = lambda name, group, buffers, root: buffers


def register(key: str, served_as: str, backend: Backend) -> None:
    """Register c10d's collectives for the dispatch key `key`.

    The process group's backend for the dispatch key `served_as` does the communication.
    """
    for operator in with_kernel_for("CPU"):
        space, _, name = operator.partition("::")
        if operator == "c10d::check_for_nan":
            borrow(operator, key)
        elif space == "c10d" and name != "monitored_barrier_":
            native.call("keep_kernel", operator, served_as, _SPARE_KEY.name)
            native.give_kernel(operator, key, partial(_run_collective, name, backend))
    note_waiting = deadlocks.note_waiting
    native.give_kernel("placement_sim::note_waiting", "CPU", lambda _, *wait: note_waiting(*wait))


def _run_collective(name: str, backend: Backend, keys: object, *arguments: Any) -> Any:
    """Check one c10d collective on simulated tensors, and run it through gloo.

    `arguments` holds the tensors, then the process group, then the options.
    """
    place = next(n for n, each in enumerate(arguments) if isinstance(each, torch.ScriptObject))
    group, options = dist.ProcessGroup.unbox(arguments[place]), list(arguments[place + 1 :])
    names = (each.name for each in _c10d_operator(name)._schema.arguments)
    given, tensors = dict(zip(names, arguments, strict=False)), tensors_in(arguments[:place])
    if is_the_backends := backend.is_its_group(group):
        backend.check(name, group, arguments[:place], options)
        if name not in POINT_TO_POINT and group.size() > 1:
            gather = partial(_gather_on_host, group)
            agreement.require_agreement(name, group, given, gather)
            backend.connect(name, group, arguments[:place], options)
    buffers = _map_tensors(partial(native.call, "on_host"), arguments[:place])
    if is_the_backends:
        buffers = backend.view_buffers(name, group, buffers, given.get("root_rank"))
    buffers = like_nccl.as_gloo_takes(name, buffers)
    try:
        # In a real gloo group `wait` blocks the host, and not just the current stream.
        stream = *_record_on_stream(name, group, given, arguments[:place]), not is_the_backends
    finally:
        # The other ranks are in this call already, and would hang if a race here kept it back.
        if name not in POINT_TO_POINT:
            _exchange(name, buffers, group, *options)
    if name == "recv_any_source_":
        agreement.note_a_receive_from_any(group)
        return _start_on_gloo(name, buffers, group, *options)
    if name in POINT_TO_POINT:
        wait = agreement.require_a_match(name, group, tensors, *options) if is_the_backends else ""
        # A GPU's later writes are queued behind a send, so they must not reach it.
        buffers = _map_tensors(Tensor.clone, buffers) if name == "send" else buffers
        start = partial(_start_on_gloo, name, buffers, group, *options)
        started = deadlocks.connect(group, options[0], start, wait)
        return native.call("background_work", started, wait, *stream)
    work = native.call("finished_work", tensors_in(arguments[0]), *stream)
    if not is_the_backends and not given.get("async_op", True):
        dist.Work.unbox(work).wait()
    returns_outputs = len(_c10d_operator(name)._schema.returns) > 1
    return (arguments[0], work) if returns_outputs else work


def _exchange(name: str, buffers: Any, group: dist.ProcessGroup, *options: Any) -> None:
    """Run the collective `name` through gloo on CPU buffers, and wait until it has finished."""
    if name == "allgather_":
        all_gather(group, buffers[0][0], buffers[1][0])
    elif name == "alltoall_":
        like_nccl.all_to_all(_run_on_gloo, group, *buffers)
    elif "reduce" in name:
        _reduce(name, buffers, group, *options)
    else:
        _run_on_gloo(name, buffers, group, *options)


def _record_on_stream(name: str, group: Any, given: Any, buffers: Any) -> tuple[torch.device, int]:
    """Record a collective's reads and writes on its stream, and return (device, stream id).

    Raise if they race with other work.
    """
    read = tensors_in(buffers)
    device = next(each.device for each in read if not each.is_cpu)
    # Each pair of ranks has a stream for each direction. A blocking call uses the current one.
    route = f"{name} {given.get('dst', given.get('src'))}" if name in POINT_TO_POINT else ""
    stream = -1 - zlib.crc32(f"{group.group_name} {route}".encode())
    if not given.get("async_op", True):
        stream = torch.accelerator.current_stream(device.index).stream_id
    is_the_root = given.get("root_rank") == group.rank()
    only_reads = {"send": True, "broadcast_": is_the_root, "reduce_": not is_the_root}.get(name)
    written = [] if only_reads else tensors_in(buffers[0])
    if name in ("barrier", "recv_any_source_"):  # the latter returns gloo's Work, with no stream
        read = written = []
    native.call("start_collective", agreement.public_name(name), device, stream, read, written)
    return device, stream


def _gather_on_host(group: Any, everyones: Tensor, mine: Tensor) -> Any:
    """Start an all-gather of the CPU tensor `mine` into `everyones`, and return gloo's Work."""
    return dist.Work.unbox(_start_on_gloo("_allgather_base_", (everyones, mine), group))


def _c10d_operator(name: str) -> Any:
    return getattr(torch.ops.c10d, name).default


def _start_on_gloo(name: str, buffers: Any, group: dist.ProcessGroup, *options: Any) -> Any:
    """Start a collective on gloo, and return its boxed Work.

    Calling through `_op_dk` releases the GIL, which gloo's threads may need.
    """
    result = _c10d_operator(name)._op_dk(_SPARE_KEY, *buffers, group.boxed(), *options)
    work = tree_leaves(result)[-1]
    if name not in POINT_TO_POINT:  # which gloo's threads do not hold
        _latest_works.append(work)
    return work


def _run_on_gloo(name: str, buffers: Any, group: dist.ProcessGroup, *options: Any) -> None:
    """Run a collective on gloo, and wait until it has finished."""
    dist.Work.unbox(_start_on_gloo(name, buffers, group, *options)).wait()


def _map_tensors(change: Callable[[Tensor], Tensor], thing: Any) -> Any:
    """Apply `change` to each tensor in a nested structure."""
    return tree_map_only(Tensor, change, thing)


def _reduce(name: str, buffers: Any, group: dist.ProcessGroup, how: Any, *options: Any) -> None:
    """Run a reducing collective on gloo, with NCCL's result for the reduction `how`."""
    how, factor, is_average = native.call("plain_reduction", how)
    if factor is not None:
        factor = (factor if factor.is_cpu else native.call("on_host", factor)).item()
    scaling = like_nccl.Scaling(factor, is_average)
    like_nccl.reduce(_run_on_gloo, scaling, name, buffers, group, how, *options)


def all_gather(group: dist.ProcessGroup, outputs: list[Tensor], mine: Tensor) -> None:
    """Gather every rank's CPU tensor `mine` into `outputs`. The sizes may differ between ranks."""
    like_nccl.all_gather(_run_on_gloo, group, outputs, mine)
