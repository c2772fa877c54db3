"""The backend "nccl": gloo under that name, with NCCL's refusals."""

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

from placement._simulator import collectives, native
from placement._simulator.as_cuda.patching import answer, provide, replace

_VERSION = 2 << 32 | 27 << 16  # 2.27.0
_TIMEOUT = timedelta(minutes=10)
_NOT_OF_EVERY_RANK = ("send", "recv_", "recv_any_source_", "barrier")
_OF_ONE_BUFFER = (
    *("allreduce_", "broadcast_", "reduce_", "send", "recv_"),
    *("_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"),
)
_checked_groups: weakref.WeakSet[Any] = weakref.WeakSet()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        """They tune a network, so all are taken and only the timeout is used."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config, self._timeout = SimpleNamespace(), _TIMEOUT

    def __init__(self, store: Any, rank: int, size: int, options: Options | None = None) -> None:
        if not torch.cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        super().__init__(store, rank, size, _gloo_options((options or self.Options())._timeout))


def _gloo_options(timeout: timedelta) -> Any:
    """Like NCCL, it then waits for another rank only when it first needs that rank."""
    gloo: Any = dist.ProcessGroupGloo
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        listener = gloo.create_device(interface=interface, lazy_init=True)
    else:
        listener = gloo.create_default_device(lazy_init=True)
    options = gloo._Options()
    options._devices, options._timeout = [listener], timeout
    return options


def _with_its_own_listener(split: Callable[..., Any]) -> Callable[..., Any]:
    """A subgroup would share its parent's, which cannot tell their connections apart."""

    @wraps(split)
    def split_group(*arguments: Any, **named: Any) -> Any:
        given = inspect.signature(split).bind(*arguments, **named).arguments
        return split(**given | {"pg_options": _gloo_options(given.get("timeout") or _TIMEOUT)})

    return split_group


def install() -> None:
    collectives.register("CUDA", served_as="CUDA", check=_check)
    native.call("time_ddp_on_the_host")
    for module in (dist, c10d, _C._distributed_c10d):
        provide(module, ProcessGroupNCCL=ProcessGroupNCCL)
    replace(
        c10d,
        _NCCL_AVAILABLE=True,
        _get_split_source=answer(),  # a subgroup connects anew
    )
    split_group = _with_its_own_listener(c10d.split_group)
    for module in (dist, c10d, dist.device_mesh):
        replace(module, split_group=split_group)
    for module in (c10d, dist.constants):
        replace(module, default_pg_nccl_timeout=_TIMEOUT)
    provide(_C, _nccl_version=answer(_VERSION), _nccl_version_suffix=answer(b""))


def _check(name: str, group: dist.ProcessGroup, tensors: list[Tensor], options: list[Any]) -> None:
    if group._get_backend_name() != "nccl":  # gloo itself takes CUDA's tensors too
        return
    for tensor in tensors if name != "barrier" else ():
        if not tensor.is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.device != (card := group.bound_device_id or tensors[0].device):
            raise ValueError(f"Tensor found on device {tensor.device} but backend is on {card}")
        if name in _OF_ONE_BUFFER and not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype is torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    if "reduce" in name and native.call("is_bitwise", options[0]):
        raise ValueError("Cannot use ReduceOp.BAND, BOR or BXOR with NCCL")
    if name in ("send", "recv_"):
        options[1] = 0  # NCCL has no tags
    if name == "barrier":
        native.call("note_wait")
    if name not in _NOT_OF_EVERY_RANK and group not in _checked_groups:
        _refuse_a_shared_card(group, tensors[0].device)
        _checked_groups.add(group)


def _refuse_a_shared_card(group: dist.ProcessGroup, device: torch.device) -> None:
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
