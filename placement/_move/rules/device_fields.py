"""Reads the `device` that an object says it is on, and words a new one in the same way."""

from __future__ import annotations

import inspect
from functools import cached_property
from typing import Any

import torch

from placement._core.torch_facts import DeviceClass, torch_knows
from placement._move.request import Request
from placement._walk import access
from placement._walk.graph import Note
from placement._walk.leaf import Leaf
from placement._walk.type_info import OBJECT, RECORD, TYPES
from placement._walk.walk import walk

_NAMES = ("device", "_device")


def device_fields(thing: object) -> dict[str, Any]:
    """Those that hold a device, its name or its index. A class's default counts."""
    info = TYPES[type(thing)]
    if info.kind not in (RECORD, OBJECT) or not (info.has_dict or info.slots):
        return {}
    own = access.fields(thing)
    found = {
        name: own.get(name, inspect.getattr_static(type(thing), name, None)) for name in _NAMES
    }
    return {name: value for name, value in found.items() if _is_a_device(value)}


def says_its_device(thing: object) -> bool:
    if TYPES[type(thing)].kind not in (RECORD, OBJECT) or type(thing) in (dict, list, tuple):
        return False
    on_the_class = inspect.getattr_static(type(thing), "device", None)
    return isinstance(on_the_class, (property, cached_property)) or "device" in device_fields(thing)


def _is_a_device(value: object) -> bool:
    return type(value) in (DeviceClass, int) or (type(value) is str and torch_knows(value))


def outdated_fields(thing: object, request: Request) -> list[Note]:
    """Each with the value that it should have on the target."""
    new = request.target.torch_device
    return [
        Note(thing, name, _spelled_like(old, new))
        for name, old in device_fields(thing).items()
        if not _names_it(old, new) and name not in request.options.skip_keys
    ]


def _names_it(value: Any, device: torch.device) -> bool:
    if type(value) is int:
        return value == _spelled_like(value, device)
    return str(value) == str(device) or (str(value) == device.type and not device.index)


def _spelled_like(old: object, new: torch.device) -> object:
    if type(old) is int and new.index is not None:
        return new.index
    return str(new) if type(old) is str else new


def left_by_skipping(thing: object, request: Request) -> list[Leaf]:
    """The tensors in its own skipped fields that are not on the target."""
    fields = access.fields(thing) if request.options.skip_keys else {}
    skipped = [value for name, value in fields.items() if name in request.options.skip_keys]
    leaves = walk(*skipped).leaves.values() if skipped else ()
    return [leaf for leaf in leaves if request.goal.moves(leaf.tensor) and not leaf.is_at_home]


def has_a_skipped_model(thing: object, request: Request) -> bool:
    """Then its `device` is still that of the model."""
    return any(leaf.is_registered for leaf in left_by_skipping(thing, request))
