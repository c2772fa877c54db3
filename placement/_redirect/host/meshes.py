"""Puts distributed tensors on their mesh's side, though every mesh says `cpu`."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from placement._core.imports import after_import
from placement._redirect.host.mode import call_without_mode
from placement._redirect.host.sides import GPU, HOST, mark_side
from placement._redirect.meshes import is_the_hosts, note_a_mesh
from placement._redirect.patches import patch, patch_static

__tracebackhide__ = True


def start() -> None:
    """Patch DTensor and `fully_shard`, so that they use their mesh's side: host or emulated GPU."""
    after_import("torch.distributed.device_mesh", _patch_device_mesh)
    is_public = torch.__version__ >= "2.5"
    api, factories = ["tensor._api"] * 2 if is_public else ["_tensor.api", "_tensor"]
    after_import(f"torch.distributed.{api}", _patch_dtensor)
    after_import(
        f"torch.distributed.{factories}",
        lambda module: patch(module, "_dtensor_init_helper", _create),
    )
    for name in ("_composable.fsdp", "fsdp._fully_shard"):  # before and since torch 2.6
        after_import(
            f"torch.distributed.{name}._fsdp_init",
            lambda module: patch(module, "_get_device_from_mesh", _device_of_a_mesh),
        )
    if torch.__version__ < "2.8":  # whose `fully_shard` needs events that the CPU's streams lack
        stream: Any = torch.cpu.Stream
        stream.record_event, stream.wait_event = lambda _: torch.cpu.Event(), lambda *_: None


def _side_of(mesh: Any) -> torch.device:
    """Return HOST or GPU for a device mesh, as the program asked for it."""
    return HOST if is_the_hosts(mesh) else GPU


def _patch_device_mesh(module: Any) -> None:
    """Patch `DeviceMesh`, so that the host's differ from the emulated GPU's, slices included."""
    if hasattr(module.DeviceMesh, "get_group"):  # which it lacks without `torch.distributed`
        patch(module.DeviceMesh, "__eq__", _are_equal)
        if torch.__version__ < "2.10":  # later, a slice knows its root
            patch(module.DeviceMesh, "__getitem__", _slice)


def _are_equal(equal: Any, mesh: Any, other: Any) -> Any:
    """Compare two meshes by their sides too, or DTensor's caches would give one for the other."""
    is_equal = equal(mesh, other)
    is_settled = mesh is other or is_equal is not True or is_dynamo_compiling()
    return is_equal if is_settled else is_the_hosts(mesh) == is_the_hosts(other)


def _slice(take: Any, mesh: Any, names: Any) -> Any:
    """Slice a mesh, and note that the slice is on the same side (host or emulated GPU)."""
    part = take(mesh, names)
    if not is_dynamo_compiling():
        note_a_mesh(part, is_the_hosts(mesh))
    return part


def _patch_dtensor(module: Any) -> None:
    """Patch the functions that make a DTensor from a tensor."""
    patch(module, "distribute_tensor", _distribute)
    patch_static(module.DTensor, "from_local", _distribute)


def _distribute(distribute: Any, /, *arguments: Any, **options: Any) -> Any:
    """Make a DTensor from a tensor, which first moves to its mesh's side: host or emulated GPU."""
    if is_dynamo_compiling():
        return distribute(*arguments, **options)
    given = inspect.signature(distribute).bind(*arguments, **options).arguments
    name, tensor = next(iter(given.items()))
    if tensor.is_cpu and not hasattr(tensor, "device_mesh"):
        moved = tensor.to(_side_of(given.get("device_mesh")))
        # `distribute_tensor` takes only leaves.
        is_cut = name == "tensor" and tensor.is_leaf and moved is not tensor
        given[name] = moved.detach().requires_grad_(tensor.requires_grad) if is_cut else moved
    return distribute(**given)


def _create(create: Any, /, *arguments: Any, **options: Any) -> Any:
    """Run a DTensor factory, and mark its result as on its mesh's side: host or emulated GPU."""
    side = _side_of(options.get("device_mesh"))
    # The factory names the device as `cpu`, which to our mode would mean the host's generator.
    made = (create if side is HOST else partial(call_without_mode, create))(*arguments, **options)
    return mark_side(made, _side_of(made.device_mesh))


def _device_of_a_mesh(find: Any, mesh: Any) -> Any:
    """Return the device that `fully_shard` computes on: `cpu:0` for the emulated GPU's mesh."""
    return _side_of(mesh) if mesh.device_type == "cpu" else find(mesh)
