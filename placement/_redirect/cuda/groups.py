"""Redirects process groups from NCCL to the vendor's backend, and `DistributedDataParallel`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from placement._redirect.cuda import moves
from placement._redirect.devices import is_cuda, real_device, real_device_type
from placement._redirect.meshes import note_a_mesh
from placement._redirect.patches import patch
from placement._redirect.report import notes
from placement._redirect.target import SPAWNED, target

__tracebackhide__ = True


def start() -> None:
    """Patch the parts of torch that ask for NCCL by name: DDP's hooks, and batches of sends."""
    patch(DistributedDataParallel, "_check_comm_hook", _check_hook)
    if dist.is_available():
        patch(dist, "batch_isend_irecv", _start_a_batch)


def _start_a_batch(start_all: Any, p2p_op_list: Any) -> Any:
    """Start sends and receives. On the device each handle stands for all, as NCCL's does."""
    from placement._core.like_nccl import Batch

    handles = start_all(p2p_op_list)
    is_split = len(handles) > 1 and is_cuda(p2p_op_list[0].tensor)
    return [Batch(handles)] * len(handles) if is_split else handles


def _check_hook(check: Any, wrapper: DistributedDataParallel, hook: Any) -> None:
    """Check a hook of DDP's, except the bfloat16 ones, for which torch demands NCCL's version."""
    if getattr(hook, "__name__", "") not in ("bf16_compress_hook", "bf16_compress_wrapper_hook"):
        check(wrapper, hook)


def _arguments_by_name(
    function: Callable[..., Any], arguments: Any, options: Any
) -> dict[str, Any]:
    """Return a call's positional and keyword arguments as one dict, by parameter name."""
    return dict(inspect.signature(function).bind(*arguments, **options).arguments)


def _names_nccl(backend: Any) -> bool:
    """Return True if this `backend` argument asks for NCCL."""
    return isinstance(backend, str) and "nccl" in backend.lower()


def extend_gloo_if_needed() -> None:
    """Register our gloo kernels if the device has no other backend.

    A group that torch or an unredirected library creates needs them too.
    """
    if dist.is_available() and target.backend.distributed_backend == "gloo":
        _extend_gloo()


def _extend_gloo() -> None:
    """Register the kernels that let gloo stand for NCCL, importing them only now."""
    import_module("placement._redirect.cuda.collectives").register_gloo_kernels()


def _real_backend(asked: Any, vendors: str) -> Any:
    """Return the backend to ask torch for, so that the group takes the tensors it would on CUDA.

    `vendors` is the vendor's counterpart of NCCL. If gloo is to serve the device, this also
    registers the kernels that it needs.
    """
    kind, text = target.backend.device_type, str(asked).lower()
    parts = dict(part.strip().split(":") for part in text.split(",") if ":" in part)
    if text == "gloo" or (parts.keys() == {"cpu", "cuda"} and parts["cpu"] == "gloo"):
        vendors = vendors if parts.get("cuda") == "nccl" else "gloo"
    elif asked is not None and not _names_nccl(asked):
        return asked
    elif vendors != "gloo":
        return vendors
    if vendors == "gloo":
        _extend_gloo()
        if target.hardware.is_emulated:
            return "gloo"
    return f"cpu:gloo,{kind}:{vendors}"


def _register_group(group: Any, asked: Any) -> None:
    """Record the backend that the program asked for, so that `get_backend` can return it.

    A vendor's group that is a Python class is also patched to send host tensors over gloo.
    """
    if isinstance(group, dist.ProcessGroup):
        if asked is not None:
            target.group_backends[group] = dist.Backend(asked) if ":" not in asked else asked
        if type(group) is not dist.ProcessGroup:
            host_groups = import_module("placement._redirect.cuda.host_groups")
            host_groups.add_gloo(group, connects_now="gloo" in str(asked))


def init_process_group(function: Any, /, *arguments: Any, **options: Any) -> None:
    """Call `init_process_group` with the vendor's backend in place of NCCL."""
    options = _arguments_by_name(function, arguments, options)
    asked = options.get("backend")
    if asked is None or _names_nccl(asked):
        options = target.backend.group_options(options)
        notes.change(f"the group's backend is {options['backend']}, and not nccl")
    options["backend"] = _real_backend(asked, options["backend"])
    options.pop("device_id", None)  # it only lets NCCL start early
    function(**options)
    _register_group(dist.group.WORLD, asked)


def new_group(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call `new_group` with the vendor's backend in place of NCCL."""
    options = _arguments_by_name(dist.distributed_c10d.new_group, arguments, options)
    asked = options.get("backend")
    if asked is not None:
        options["backend"] = _real_backend(asked, target.backend.distributed_backend)
    if _names_nccl(asked):
        options["pg_options"] = None
    options.pop("device_id", None)
    group = target.backend.subgroup_maker(function)(**options)
    _register_group(group, asked or target.group_backends.get(dist.group.WORLD or dist))
    return group


def make_mesh(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call `init_device_mesh` or `DeviceMesh`, with the real device type in place of "cuda"."""
    options = _arguments_by_name(function, arguments, options)
    asked = options["device_type"]
    mesh = function(**options | {"device_type": real_device_type(asked)})
    note_a_mesh(mesh, is_the_hosts=asked == "cpu")
    return mesh


def get_backend(function: Any, group: Any = None) -> Any:
    """Return the backend that the program asked for when it created the group."""
    actual = function(group)
    return target.group_backends.get(group or dist.group.WORLD, actual)


def is_nccl_available(function: Any) -> bool:
    """Return True, since another backend always stands in for NCCL."""
    return True


def is_backend_available(function: Any, backend: str) -> bool:
    return _names_nccl(backend) or bool(function(backend))


def barrier(
    function: Any, group: Any = None, async_op: bool = False, device_ids: Any = None, **options: Any
) -> Any:
    """Call `torch.distributed.barrier` without `device_ids`, which hold CUDA indices."""
    return function(group, async_op, **options)


def launch(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call `torch.multiprocessing.spawn` or `start_processes`, with `nprocs` in the environment.

    Unlike other launchers, these do not tell the children how many they are.
    """
    outer = os.environ.get(SPAWNED)
    os.environ[SPAWNED] = str(_arguments_by_name(function, arguments, options).get("nprocs", 1))
    try:
        return function(*arguments, **options)
    finally:
        os.environ.pop(SPAWNED) if outer is None else os.environ.update({SPAWNED: outer})


def init_ddp(
    init: Any,
    self: DistributedDataParallel,
    module: Module,
    device_ids: Any = None,
    output_device: Any = None,
    *arguments: Any,
    **options: Any,
) -> None:
    """Call `DistributedDataParallel.__init__` with real devices in place of CUDA indices."""
    devices = [real_device(each) for each in device_ids or ()]
    if devices and not target.hardware.takes_device_ids:
        init(self, module, None, None, *arguments, **options)
        self.register_forward_pre_hook(_MoveInputs(), with_kwargs=True)
        return
    init(self, module, devices or None, real_device(output_device), *arguments, **options)
    if devices and not moves.has_streams():
        self.use_side_stream_for_tensor_copies = False


class _MoveInputs:
    """A forward pre-hook that moves the inputs to the device, as `device_ids` does on CUDA."""

    def __call__(self, wrapper: Module, arguments: Any, options: Any) -> Any:
        """Move the tensors among a forward call's arguments to the current device."""
        return tree_map_only(Tensor, lambda x: moves.to(x, x.to, "cuda"), (arguments, options))

    def __deepcopy__(self, memo: object) -> _MoveInputs:
        """Return this same stateless hook, since `__reduce__` would give one that does nothing."""
        return self

    def __reduce__(self) -> Any:
        """Pickle as a hook that does nothing, so that a saved model loads without this package."""
        return getattr, (nullcontext(), "__exit__")
