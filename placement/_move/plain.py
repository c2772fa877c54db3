"""The short way through a move, for the usual batch: containers and records of plain tensors.

It takes the same three steps as the general way, but remembers no paths and handles no cycles. At
anything unusual it gives up, before it has copied.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from placement._device import Device
from placement._walk import access
from placement._walk.type_info import ARRAY, ATOMS, DEVICE_NOTES, INERT, MAPPINGS, MAX_DEPTH, TYPES

CONTAINERS = frozenset({dict, list, tuple})
_BEING_COLLECTED = object()


class NotPlain(Exception):
    """The general way is needed."""


def collect(
    holder: Any,
    target: Device,
    dtype: torch.dtype | None,
    strays: dict[int, Tensor],
    seen: dict[int, Any],
    depth: int = 1,
) -> bool:
    """Add to `strays` what must be copied, and return whether there is any in `holder`.

    `seen` gets each inner holder of a stray, after those inside it, and None for the others.
    """
    cls = type(holder)
    if cls is dict:
        if "param_groups" in holder:  # an optimizer's state_dict, with counts that stay
            raise NotPlain
        values = holder.values()
    else:
        values = holder if cls in CONTAINERS else _values(holder)
    if len(values) > 32 and ATOMS.issuperset(map(type, values)):
        return False
    holds_stray, leaves_host = False, not target.is_host
    for value in values:
        cls = type(value)
        if cls is Tensor:
            if (leaves_host if value.is_cpu else value.device != target.torch_device) or (
                dtype and value.dtype is not dtype and value.is_floating_point()
            ):
                strays[id(value)] = value
                holds_stray = True
        elif cls in ATOMS:
            pass
        elif cls in CONTAINERS or TYPES[cls].is_simple_record:
            key = id(value)
            if key not in seen:
                if depth == MAX_DEPTH:
                    raise NotPlain
                seen[key] = _BEING_COLLECTED
                holds = collect(value, target, dtype, strays, seen, depth + 1)
                del seen[key]
                seen[key] = value if holds else None
            elif seen[key] is _BEING_COLLECTED:
                raise NotPlain
            if seen[key] is not None:
                holds_stray = True
        elif TYPES[cls].kind not in (INERT, ARRAY):
            raise NotPlain
    return holds_stray


def _values(record: Any) -> list[Any]:
    info = TYPES[type(record)]
    if info.container in MAPPINGS and info.container.__contains__(record, "param_groups"):
        raise NotPlain
    values = list(access.values(record, info)) if info.container else []
    if info.has_dict:
        attributes = access.attributes(record)
        if "_metadata" in attributes:  # a state dict, whose weights may be tied
            raise NotPlain
        if info.is_passed_over and not attributes.keys().isdisjoint(DEVICE_NOTES):
            raise NotPlain
        values += attributes.values()
    return values


def rebuild(root: Any, seen: dict[int, Any], new: dict[int, Any]) -> Any:
    seen[id(root)] = root
    for holder_id, holder in seen.items():
        cls = type(holder)
        if cls is dict:
            clone = holder.copy()
            for key, value in holder.items():
                if id(value) in new:
                    clone[key] = new[id(value)]
        elif cls in CONTAINERS:
            clone = cls(map(new.get, map(id, holder), holder))
        elif holder is None:
            continue
        else:
            clone = _rebuilt_record(holder, new)
        new[holder_id] = clone
    return new[id(root)]


def _rebuilt_record(record: Any, new: dict[int, Any]) -> Any:
    info = TYPES[type(record)]
    if info.container is None:
        clone = access.shallow_copy(record)
    else:
        changed = {k: new[id(v)] for k, v in access.items(record, info) if id(v) in new}
        if info.is_immutable:
            clone = access.with_items(record, changed)
        else:
            clone = access.shallow_copy(record)
            for key, value in changed.items():
                info.container.__setitem__(clone, key, value)
    if info.has_dict:
        attributes = access.attributes(clone)
        for name, value in access.attributes(record).items():
            if id(value) in new:
                attributes[name] = new[id(value)]
    return clone
