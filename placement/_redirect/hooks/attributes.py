"""Gives the program an object to read one attribute from: the owner itself, or a stand-in."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from placement._redirect.cuda.namespace import namespace
from placement._redirect.devices import HOST, DeviceClass, as_cuda, real_type
from placement._redirect.hooks import methods
from placement._redirect.host import sides
from placement._redirect.rewrite import marks

__tracebackhide__ = True

_CUDA = namespace("torch.cuda")
_CONCERNED = (Tensor, Module, PackedSequence, type, type(torch))


class _Holding:
    def __init__(self, name: str, value: Any) -> None:
        setattr(self, name, value)


def seen(owner: Any, name: str) -> Any:
    if not issubclass(type(owner), _CONCERNED):
        return owner
    if name == "device":
        if sides.are_told_apart() and isinstance(owner, Tensor):
            return _Holding(name, sides.device_of(owner))
        return owner
    if owner is torch:
        if name == "accelerator":
            real_type("cuda")  # the vendor's package may not have been loaded yet
        return _Holding(name, _CUDA) if name == "cuda" else owner
    if name == "is_cuda":
        data = owner.data if isinstance(owner, PackedSequence) else owner
        return _Holding(name, sides.is_cuda(data)) if isinstance(data, Tensor) else owner
    if name == "is_cpu":
        is_on_the_device = (
            sides.are_told_apart() and isinstance(owner, Tensor) and sides.is_cuda(owner)
        )
        return _Holding(name, False) if is_on_the_device else owner
    if name in marks.METHODS and (isinstance(owner, Tensor) or hasattr(owner, name)):
        ours = methods.stand_in(owner, name, getattr(owner, name))
        return owner if ours is None else _Holding(name, ours)
    return owner


def seen_by_name(owner: Any, name: Any) -> Any:
    """For `getattr`."""
    if name in ("type", "index") and type(owner) is DeviceClass:
        return named(owner)
    return seen(owner, name) if name in marks.ATTRIBUTES or name in marks.METHODS else owner


def named(owner: Any) -> Any:
    """For `type` and `index`."""
    if type(owner) is not DeviceClass or owner is HOST:
        return owner
    is_cuda, index = as_cuda(owner)
    if not is_cuda:
        return owner
    device: Any = _Holding("type", "cuda")
    device.index = index
    return device
