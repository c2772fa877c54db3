"""Provides the "nccl" backend: gloo under that name, with NCCL's checks and errors."""

from __future__ import annotations

import inspect
import os
import socket
import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import _C, Tensor
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from placement._core.like_nccl import Batch
from placement._simulator import collectives, deadlocks, native
from placement._simulator.as_cuda.patching import provide, replace, returning

_VERSION = 2 << 32 | 27 << 16  # 2.27.0
_TIMEOUT = timedelta(minutes=10)
# From ProcessGroupNCCL.cpp: which of a collective's first two arguments must be contiguous.
_CONTIGUOUS = {
    **dict.fromkeys(["allreduce_", "broadcast_", "reduce_", "reduce_scatter_"], (0,)),
    **dict.fromkeys(["allgather_", "gather_"], (1,)),
    **dict.fromkeys(["_allgather_base_", "alltoall_", "alltoall_base_"], (0, 1)),
}
_DENSE = ("send", "recv_", "allreduce_coalesced_")
# For these NCCL checks strides too loosely, and then reads and writes in memory order.
_IGNORING_STRIDES = (
    *("send", "recv_", "_reduce_scatter_base_", "scatter_", "gather_"),
    *("reduce_scatter_tensor_coalesced_", "allgather_into_tensor_coalesced_"),
    *("_allgather_base_", "alltoall_base_", "alltoall_"),  # these let channels last through
)
_checked_groups: weakref.WeakSet[Any] = weakref.WeakSet()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """A gloo backend with the name and constructor of NCCL's."""

    class Options:
        """NCCL's options. All are accepted, but only the timeout has an effect."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config, self._timeout = SimpleNamespace(), _TIMEOUT

    def __init__(self, store: Any, rank: int, size: int, options: Options | None = None) -> None:
        """Create the gloo backend, and publish this rank's pid. Raise if no card is visible."""
        if not torch.cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        deadlocks.publish_process_id(store, rank)
        super().__init__(store, rank, size, _gloo_options((options or self.Options())._timeout))


def _gloo_options(timeout: timedelta) -> Any:
    """Return options that make gloo connect to a rank only when it first needs it, like NCCL."""
    gloo: Any = dist.ProcessGroupGloo
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        listener = gloo.create_device(interface=interface, lazy_init=True)
    else:
        listener = gloo.create_default_device(lazy_init=True)
    options = gloo._Options()
    options._devices, options._timeout = [listener], timeout
    return options


def _with_its_own_listener(split: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `split_group` so that each subgroup gets its own gloo listener.

    A subgroup would share its parent's listener, which cannot tell their connections apart.
    """

    @wraps(split)
    def split_group(*arguments: Any, **named: Any) -> Any:
        """Call torch's `split_group` with new gloo options in place of `pg_options`."""
        given = inspect.signature(split).bind(*arguments, **named).arguments
        return split(**given | {"pg_options": _gloo_options(given.get("timeout") or _TIMEOUT)})

    return split_group


def _with_one_handle(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `batch_isend_irecv`, so that in NCCL's groups one handle stands for the whole batch."""

    @wraps(start)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        handles, first = start(p2p_op_list), p2p_op_list[0]
        is_nccls = first.tensor.is_cuda and _is_nccl_group(first.group or dist.group.WORLD)
        return [Batch(handles)] if is_nccls else handles

    return batch_isend_irecv


def install() -> None:
    """Make torch.distributed's "nccl" backend available, running on gloo."""
    collectives.register(
        "CUDA",
        "CUDA",
        collectives.Backend(
            _is_nccl_group, _check_like_nccl, _check_cards_on_first_use, _view_as_nccl_does
        ),
    )
    native.call("time_ddp_on_the_host")
    for module in (dist, c10d, _C._distributed_c10d):
        provide(module, ProcessGroupNCCL=ProcessGroupNCCL)
    replace(
        c10d,
        _NCCL_AVAILABLE=True,
        _get_split_source=returning(),  # a subgroup connects anew
    )
    split_group = _with_its_own_listener(c10d.split_group)
    for module in (dist, c10d, dist.device_mesh):
        replace(module, split_group=split_group)
    batch_isend_irecv = _with_one_handle(c10d.batch_isend_irecv)
    for module in (dist, c10d):
        replace(module, batch_isend_irecv=batch_isend_irecv)
    for module in (c10d, dist.constants):
        replace(module, default_pg_nccl_timeout=_TIMEOUT)
    provide(_C, _nccl_version=returning(_VERSION), _nccl_version_suffix=returning(b""))


def _is_nccl_group(group: Any) -> bool:
    """Return True if the group was made with "nccl". A gloo group takes CUDA tensors too."""
    return "nccl" in c10d._world.pg_backend_config.get(group, group._get_backend_name())


def _is_contiguous(tensor: Tensor) -> bool:
    """Return True if the tensor is contiguous in the default or a channels-last format."""
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return any(tensor.is_contiguous(memory_format=each) for each in formats)


def _view_as_nccl_does(name: str, group: Any, buffers: Any, root: int | None) -> Any:
    """View a collective's tensors in memory order, where NCCL would ignore their strides.

    Raise for a tensor with gaps. The root's own stay as they are, since that part is a plain copy.
    """
    if name not in _IGNORING_STRIDES:
        return buffers
    own = []
    if root == group.rank():
        shares, single = buffers if name == "gather_" else buffers[::-1]
        own = [shares[0][root], single[0]]

    def in_memory_order(tensor: Tensor) -> Tensor:
        """View a dense tensor as if it were contiguous, and raise if it has gaps."""
        if tensor.is_contiguous() or any(tensor is each for each in own):
            return tensor
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be contiguous, or NCCL would use the bytes between them")
        return tensor.as_strided([tensor.numel()], [1]).view(tensor.shape)

    return tree_map_only(Tensor, in_memory_order, buffers)


def _check_like_nccl(name: str, group: dist.ProcessGroup, buffers: Any, options: list[Any]) -> None:
    """Raise NCCL's error for a tensor or reduction that NCCL rejects.

    Like NCCL, also ignore the tag of a send or receive, and make a barrier wait for the device.
    """
    tensors = tree_leaves(buffers)
    if not all(map(_is_contiguous, tree_leaves([buffers[n] for n in _CONTIGUOUS.get(name, ())]))):
        raise ValueError("Tensors must be contiguous")
    for tensor in tensors if name != "barrier" else ():
        if not tensor.is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.device != (card := group.bound_device_id or tensors[0].device):
            raise ValueError(f"Tensor found on device {tensor.device} but backend is on {card}")
        if name in _DENSE and not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be non-overlapping and dense")
        if tensor.dtype is torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    if "reduce" in name and native.call("name_of_reduction", options[0]).startswith("B"):
        raise ValueError("Cannot use ReduceOp.BAND, BOR or BXOR with NCCL")
    if name in ("send", "recv_"):
        options[1] = 0  # NCCL has no tags
    if name == "barrier":
        native.call("note_wait", tensors[0].get_device())


def _check_cards_on_first_use(
    name: str, group: dist.ProcessGroup, buffers: Any, _: list[Any]
) -> None:
    """Raise at a group's first collective, barriers aside, if two of its ranks share a card."""
    if name != "barrier" and group not in _checked_groups:
        _refuse_a_shared_card(group, tree_leaves(buffers)[0].device)
        _checked_groups.add(group)


def _refuse_a_shared_card(group: dist.ProcessGroup, device: torch.device) -> None:
    """Raise NCCL's "Duplicate GPU detected" if two ranks of the group use the same card."""
    properties: Any = torch.cuda.get_device_properties(device)
    card = properties.pci_bus_id
    mine = torch.tensor([zlib.crc32(socket.gethostname().encode()), card], device="cpu")
    theirs = [torch.empty_like(mine) for _ in range(group.size())]
    collectives.all_gather(group, theirs, mine)
    ranks: dict[tuple[int, ...], int] = {}
    for rank, each in enumerate(theirs):
        if (first := ranks.setdefault(tuple(each.tolist()), rank)) != rank:
            raise dist.DistBackendError(
                f"Duplicate GPU detected: rank {first} and rank {rank} are both on the simulator's "
                f"card {int(each[1])}, which NCCL refuses. Give each rank its own, with "
                "torch.cuda.set_device(local_rank), and the simulator enough with --count."
            )
