"""Keeps tensors, such as those that `keep_dtype=` names, from any cast in an own method."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from placement._move.goal import Goal
from placement._move.views import View, view_of
from placement._walk.identity import IdentitySet, Things


class NamedTensors:
    """The named tensors, and what has been made of them, such as their `.data` or a moved copy."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._tensors: Things = IdentitySet()
        self._views: set[View] = set()

    def add(self, things: Iterable[Any]) -> None:
        for tensor in (thing for thing in things if issubclass(type(thing), Tensor)):
            self._tensors.add(tensor)
            self._views.update(filter(None, [view_of(tensor)]))

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def without_a_cast(self, source: Tensor, result: Tensor) -> Tensor:
        """Return `result`, which was converted from `source`, with no cast if that is named."""
        if not (self and (source in self._tensors or view_of(source) in self._views)):
            return result
        dtype = self._goal.on(result.device).uncast().dtype_for(source)
        if source.is_floating_point() and result.is_floating_point() and result.dtype is not dtype:
            if source.layout is torch.strided and result.stride() != source.stride():
                result = torch.empty_like(result, dtype=dtype).copy_(source)
            else:
                result = source.to(result.device, dtype)
        if view := view_of(result):
            self._views.add(view)
        else:
            self._tensors.add(result)
        return result
