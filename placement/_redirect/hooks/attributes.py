"""Hooks for attribute reads. Each returns the object to read from: the owner, or a stand-in."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from placement._redirect import meshes
from placement._redirect.cuda.namespace import driver_stand_in, namespace
from placement._redirect.cuda.tuning import plan_cache
from placement._redirect.cuda.versions import cuda_version
from placement._redirect.devices import DeviceClass, as_cuda, device_of, is_cuda, real_device_type
from placement._redirect.hooks import methods
from placement._redirect.rewrite import marks
from placement._redirect.target import target

__tracebackhide__ = True

_NAMESPACES = {name: namespace(f"torch.{name}") for name in ("cuda", "accelerator")}
_WITH_A_DEVICE = (Tensor, torch.UntypedStorage, torch.TypedStorage)
_CONCERNED = (*_WITH_A_DEVICE, Module, PackedSequence, type)


class AttributeHolder:
    """An object with one attribute, which rewritten code reads in place of the owner's."""

    def __init__(self, name: str, value: Any) -> None:
        setattr(self, name, value)


def read_attribute(owner: Any, name: str) -> Any:
    """Return an object whose attribute `name` is what `owner`'s would be on CUDA."""
    if name == "next_functions" and isinstance(owner, Node):
        target.hardware.prepare_next_functions(owner)
    if name == "device_type":
        return AttributeHolder(name, "cuda") if _is_the_devices_mesh(owner) else owner
    if owner is torch:
        is_ours = name in _NAMESPACES and hasattr(torch, name)
        return AttributeHolder(name, _NAMESPACES[name]) if is_ours else owner
    if owner is torch._C and name.startswith(marks.DRIVER_PREFIX):
        return AttributeHolder(name, driver_stand_in(name))
    if owner is torch.version and name == "cuda":
        return AttributeHolder(name, cuda_version(owner.cuda))
    if name == "cuda_stream" and isinstance(owner, torch.Stream) and not hasattr(owner, name):
        return AttributeHolder(name, owner.stream_id)
    if name == "cufft_plan_cache" and owner is torch.backends.cuda:
        return AttributeHolder(name, plan_cache)
    if not issubclass(type(owner), _CONCERNED):
        return owner
    if name == "device":
        is_a_question = target.hardware.is_emulated and isinstance(owner, _WITH_A_DEVICE)
        return AttributeHolder(name, device_of(owner)) if is_a_question else owner
    if name == "is_cuda":
        data = owner.data if isinstance(owner, PackedSequence) else owner
        return AttributeHolder(name, is_cuda(data)) if isinstance(data, _WITH_A_DEVICE) else owner
    if name == "is_cpu":
        return (
            AttributeHolder(name, False) if isinstance(owner, Tensor) and is_cuda(owner) else owner
        )
    if name in marks.METHODS and (isinstance(owner, Tensor) or hasattr(owner, name)):
        ours = methods.stand_in(owner, name, getattr(owner, name))
        return owner if ours is None else AttributeHolder(name, ours)
    return owner


def _is_the_devices_mesh(owner: Any) -> bool:
    """Return True for a device mesh that the program would have on CUDA."""
    if not isinstance(owner, DeviceMesh) or owner.device_type != real_device_type("cuda"):
        return False
    ask = meshes.is_the_hosts_when_traced if is_dynamo_compiling() else meshes.is_the_hosts
    return owner.device_type != "cpu" or not ask(owner)


def read_dynamic_attribute(owner: Any, name: Any) -> Any:
    """Return the object on which to call `getattr`, so that `is_cuda` and the like say CUDA."""
    if name in ("type", "index") and type(owner) is DeviceClass:
        return read_device_field(owner)
    return (
        read_attribute(owner, name) if name in marks.ATTRIBUTES or name in marks.METHODS else owner
    )


def read_device_field(owner: Any) -> Any:
    """Return a stand-in with CUDA's `type` and `index` for a redirected device, or the owner."""
    if type(owner) is not DeviceClass:
        return owner
    is_redirected, index = as_cuda(owner)
    if not is_redirected:
        return owner
    device: Any = AttributeHolder("type", "cuda")
    device.index = index
    return device


def attribute_getter(*paths: str) -> Any:
    """Replace `operator.attrgetter`, so that `is_cuda` and `device.type` give CUDA's answer."""
    asks = [path for path in paths if str(path).endswith(("is_cuda", "is_cpu", "device.type"))]
    return partial(_read_paths, paths) if asks else operator.attrgetter(*paths)


def _read_paths(paths: tuple[str, ...], owner: Any) -> Any:
    """Read each dotted path from the owner as redirected code would, and as `attrgetter` does."""
    values = []
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(read_dynamic_attribute(value, name), name)
        values.append(value)
    return tuple(values) if len(paths) > 1 else values[0]
