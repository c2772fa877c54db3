"""Spells out where something sits in a walk: `batch["targets"][3].boxes`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from placement._core.render import printable, quoted
from placement._walk.access import ATTRIBUTE, ITEM, field_names
from placement._walk.graph import Graph, Link
from placement._walk.leaf import Leaf

_KINDS = ((Module, "model"), (Optimizer, "optimizer"), (Tensor, "tensor"), (object, "batch"))


def _usual_name(root: object) -> str:
    return next(name for kind, name in _KINDS if issubclass(type(root), kind))


class Paths:
    def __init__(self, *graphs: Graph, name_root: Callable[[Any], str] | None = None) -> None:
        """The roots of each later graph are in an earlier one."""
        self._graphs, self._name_root = graphs, name_root or _usual_name

    def of(self, thing: object) -> str:
        """The path for a message, with any control codes in it spelled out."""
        return printable(self.verbatim(thing))

    def verbatim(self, thing: object) -> str:
        steps = []
        while (link := self._link(thing)) and link[0] is not None:
            thing, how, key = link
            steps.append(self._item(thing, key) if how == ITEM else f".{key}")
        root = thing if link else self._graphs[0].roots[0]
        return self._name_root(root) + "".join(reversed(steps))

    def _link(self, thing: object) -> Link | None:
        for graph in self._graphs:
            leaf = graph.leaf_of(thing)
            if leaf and leaf.is_registered:
                return leaf.holder, ATTRIBUTE, leaf.name
            if id(thing) in graph.links:
                return graph.links[id(thing)][0]
        gradient = self._gradients.get(id(thing))
        return (gradient.holder, ATTRIBUTE, gradient.name) if gradient else None

    @cached_property
    def _gradients(self) -> dict[int, Leaf]:
        return self._graphs[0].gradients()

    @cached_property
    def _parameter_numbers(self) -> dict[int, int]:
        groups = (g for optimizer in self._graphs[0].optimizers for g in optimizer.param_groups)
        keys = dict.fromkeys(id(parameter) for group in groups for parameter in group["params"])
        return {key: number for number, key in enumerate(keys)}

    def _item(self, holder: object, key: Any) -> str:
        if names := field_names(holder)[key : key + 1] if type(key) is int else ():
            return f".{names[0]}"
        if isinstance(key, str):
            return f"[{json.dumps(key, ensure_ascii=False)}]"
        if not isinstance(key, Tensor):
            return f"[{quoted(key)}]"
        # An optimizer's state is keyed by parameter.
        if (leaf := self._graphs[0].leaf_of(key)) and leaf.is_registered:
            return f"[{self.verbatim(key)}]"
        number = self._parameter_numbers.get(id(key))
        return "[<tensor>]" if number is None else f"[<parameter {number}>]"
