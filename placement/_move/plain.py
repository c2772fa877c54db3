"""The short way through a move, for the usual batch: dicts, lists and tuples of plain tensors.

It takes the same three steps as the general way, without remembering paths. At anything else it
gives up, before it has copied a byte.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from placement._move.shapes import ARRAY, ATOMS, INERT, SHAPES

CONTAINERS = frozenset({dict, list, tuple})
_MAX_DEPTH = 16


class NotPlain(Exception):
    """The general way is needed."""


def collect(
    container: Any,
    device: torch.device,
    dtype: torch.dtype | None,
    strays: dict[int, Tensor],
    seen: dict[int, Any],
    depth: int = 0,
) -> bool:
    """Add to `strays` what must be copied, and return whether there is any in `container`.

    `seen` gets each inner container that holds a stray, after those inside it, and None for others.
    """
    values = container.values() if type(container) is dict else container
    if len(container) > 32 and ATOMS.issuperset(map(type, values)):
        return False
    holds_stray = False
    for value in values:
        cls = type(value)
        if cls is Tensor:
            if value.device != device or (
                dtype and value.dtype is not dtype and value.is_floating_point()
            ):
                strays[id(value)] = value
                holds_stray = True
        elif cls in ATOMS:
            pass
        elif cls in CONTAINERS:
            key = id(value)
            if key not in seen:
                if depth == _MAX_DEPTH or value is container:  # a cycle ends up here too
                    raise NotPlain
                seen[key] = (
                    value if collect(value, device, dtype, strays, seen, depth + 1) else None
                )
            if seen[key] is not None:
                holds_stray = True
        elif SHAPES[cls].role not in (INERT, ARRAY):
            raise NotPlain
    return holds_stray


def rebuild(root: Any, seen: dict[int, Any], new: dict[int, Any]) -> Any:
    replaced = new.get
    for container in (*seen.values(), root):
        if type(container) is dict:
            new[id(container)] = {key: replaced(id(v), v) for key, v in container.items()}
        elif container is not None:
            new[id(container)] = type(container)(map(replaced, map(id, container), container))
    return new[id(root)]
