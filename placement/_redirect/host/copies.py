"""Copies a tensor to the host or the emulated GPU, together with a jagged tensor's offsets."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from placement._redirect.host.sides import mark_side

__tracebackhide__ = True


def copy_to(side: torch.device, tensor: Tensor) -> Any:
    """Return a copy of the tensor on the given side (host or emulated GPU)."""
    copy = tensor.clone()
    if copy.layout is torch.jagged:
        move_the_offsets(copy, side)
    return mark_side(copy, side)


def move_the_offsets(jagged: Any, side: torch.device) -> None:
    """Copy a jagged tensor's offsets and lengths to the given side (host or emulated GPU).

    The copies keep the same symbolic ragged size, or the two tensors could not be added.
    """
    sizes = sys.modules[type(jagged).__module__]._tensor_symint_registry
    for name in ("_offsets", "_lengths"):
        if (old := getattr(jagged, name)) is not None:
            setattr(jagged, name, new := mark_side(old.clone(), side))
            if old in sizes:
                sizes[new] = sizes[old]
