"""Where a module's weights ended up after its own methods ran. Its plain attributes follow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from placement._move.goal import Goal
from placement._move.overrides.converter import Converter
from placement._walk.graph import Graph, registered_in
from placement._walk.identity import IdentityDict, Things


class Destinations:
    """Made before the methods of `modules` run."""

    def __init__(self, modules: Iterable[Module], graph: Graph, converter: Converter) -> None:
        self._graph, self._converter = graph, converter
        self._before = IdentityDict((m, self._first_device(m)) for m in modules if m in graph)

    def of(self, module: Module, done: Things) -> Goal:
        """Its device is None if they were kept back. What no method has `done` goes to the goal."""
        for each in (module, *self._graph.owners_of(module)):
            if each not in done or each not in self._before:
                break
            if (first := self._first_device(each)) is not None:  # otherwise it follows its owner
                return self._converter.goal.on(self._device_of(each, first)).uncast()
        return self._converter.goal.uncast()

    def _device_of(self, module: Module, first: torch.device) -> torch.device | None:
        target = self._converter.goal.device
        if target is None or any(weight.device == target for weight in self._weights(module)):
            return target
        return None if first == self._before[module] else first

    def _first_device(self, module: Module) -> torch.device | None:
        return next((weight.device for weight in self._weights(module)), None)

    def _weights(self, module: Module) -> Iterator[Tensor]:
        """Its own, or with none, those of its children."""
        for each in module.modules():
            weights = [t for _, t in registered_in(each) if not self._converter.stays(t)]
            yield from weights
            if weights and each is module:
                return
