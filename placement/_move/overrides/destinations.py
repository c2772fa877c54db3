"""Where a module's weights ended up after its own methods ran. Its plain attributes follow."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from placement._move.transfer.copier import Copier
from placement._walk.graph import Graph, registered_in


class Home(NamedTuple):
    device: torch.device | None  # None where they were kept back
    is_cast: bool


class Homes:
    """Made before the methods run. Any module but the `watched` ones goes to the target."""

    def __init__(
        self, watched: Iterable[Module], walk: Graph, copier: Copier, kept: Collection[int]
    ) -> None:
        self._walk, self._copier, self._kept = walk, copier, kept
        self.target = Home(copier.device, True)
        self._watched = list(watched)
        self._before = {id(module): self._first_device(module) for module in self._watched}

    def of(self, module: Module) -> Home:
        for each in (module, *self._walk.owners_of(module)):
            if id(each) not in self._before:
                break
            if (device := self._first_device(each)) is not None:  # otherwise it follows its owner
                return Home(self._device_of(each, device), self._is_cast(each))
        return self.target

    def apart(self) -> dict[Home, list[Module]]:
        """The modules that did not simply go to the target."""
        groups: dict[Home, list[Module]] = {}
        for module in self._watched:
            groups.setdefault(self.of(module), []).append(module)
        groups.pop(self.target, None)
        return groups

    def _device_of(self, module: Module, first: torch.device) -> torch.device | None:
        target = self._copier.device
        if target is None or any(weight.device == target for weight in self._weights(module)):
            return target
        return None if first == self._before[id(module)] else first

    def _is_cast(self, module: Module) -> bool:
        copier, has_floats = self._copier, False
        for weight in self._weights(module) if copier.dtype else ():
            if weight.is_floating_point() and id(weight) not in copier.never_cast:
                if weight.dtype is copier.dtype:
                    return True
                has_floats = True
        return not has_floats

    def _first_device(self, module: Module) -> torch.device | None:
        return next((weight.device for weight in self._weights(module)), None)

    def _weights(self, module: Module) -> Iterator[Tensor]:
        """Its own, or with none, those of its children."""
        for each in module.modules():
            weights = [tensor for _, tensor in registered_in(each) if id(tensor) not in self._kept]
            yield from weights
            if weights and each is module:
                return
