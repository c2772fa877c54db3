"""What a walk found, and what holds what. Every table is keyed by `id`, in order of discovery."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from placement._walk.access import MANAGED
from placement._walk.leaf import Leaf, Role
from placement._walk.type_info import MODULE, TYPES

Link = tuple[Any, int, Any]  # holder (None for a root), how, key
Passable = Callable[[Any], bool]


class Graph:
    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.roots = roots
        self.objects: dict[int, Any] = {}
        self.links: dict[int, list[Link]] = {}
        self.leaves: dict[int, Leaf] = {}
        self.in_place: set[int] = set()  # to be changed, not copied
        self.arrays: list[Any] = []
        self.self_movers: list[Any] = []
        self.notes: list[tuple[Any, str, Any]] = []  # attributes that name a device or dtype
        self.modules: list[Module] = []
        self.unregistered: set[int] = set()  # modules in another's plain attributes
        self.optimizers: list[Optimizer] = []
        self.referenced: list[Module | Optimizer] = []  # merely referred to

    def data(self) -> dict[int, Tensor]:
        """The tensors in items and attributes, as opposed to those only in torch's own tables."""
        return {
            key: found.tensor
            for key, found in self.leaves.items()
            if key in self.links and found.role is not Role.OPTIMIZED
        }

    def gradients(self) -> dict[int, Leaf]:
        """Those that move with their tensors. Each one's holder is that tensor."""
        owners = (Role.WEIGHT, Role.TRAINED, Role.OPTIMIZED)
        return {
            id(grad): Leaf(grad, found.role, found.tensor, "grad")
            for found in self.leaves.values()
            if (found.role in owners or found.is_registered) and found.tensor.is_leaf
            if (grad := found.tensor.grad) is not None
        }

    def templates(self) -> set[int]:
        """The tensors on `meta` that a module holds but `Module.to` would never come to."""
        candidates = self.leaves.keys() if self.unregistered else self.leaves.keys() & self.links
        on_meta = [(key, self.leaves[key]) for key in candidates if self.leaves[key].tensor.is_meta]
        if not (on_meta and self.modules):
            return set()
        held = self.below(map(id, self.modules))
        passed = [id(m) for m in self.modules if self.owner_of(m) is None]
        registered = self.below(passed, by=(MANAGED,))
        return {
            key
            for key, found in on_meta
            if (id(found.holder) not in registered if found.is_registered else key in held)
        }

    def owners_of(self, thing: object) -> Iterator[Module]:
        """The modules on the way from a root to `thing`, the nearest first."""
        while (thing := self.links[id(thing)][0][0]) is not None:
            if TYPES[type(thing)].kind == MODULE:
                yield thing

    def owner_of(self, thing: object) -> Module | None:
        return next(self.owners_of(thing), None)

    def above(self, keys: Iterable[int], through: Passable = lambda _: True) -> set[int]:
        """`keys`, and whatever holds them by way of holders that are `through`."""
        reached = list(keys)
        seen = set(reached)
        for key in reached:
            holders = [link[0] for link in self.links.get(key, ())]
            if key in self.leaves and self.leaves[key].is_registered:
                holders.append(self.leaves[key].holder)
            for holder in holders:
                if holder is not None and id(holder) not in seen and through(holder):
                    seen.add(id(holder))
                    reached.append(id(holder))
        return seen

    def below(
        self, keys: Iterable[int], through: Passable = lambda _: True, by: Collection[int] = ()
    ) -> set[int]:
        """`keys`, and whatever they hold that is `through`; with `by`, held only in those ways."""
        parts: dict[int, list[int]] = {}
        for key, links in self.links.items():
            for holder, how, _ in links:
                if not by or how in by:
                    parts.setdefault(id(holder), []).append(key)
        reached = list(keys)
        seen = set(reached)
        for key in reached:
            for part in parts.get(key, ()):
                if part not in seen and through(self.objects[part]):
                    seen.add(part)
                    reached.append(part)
        return seen


def registered_in(module: Module) -> list[tuple[str, Tensor]]:
    """A module's own parameters and buffers."""
    tables = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in tables if tensor is not None]


def descendants(modules: Iterable[Module], seen: set[int]) -> list[Module]:
    """`modules` and all that is registered in them, less those in `seen`, which gains the rest."""
    found, waiting = [], list(modules)
    for module in waiting:
        if id(module) not in seen:
            seen.add(id(module))
            found.append(module)
            waiting += (child for child in module._modules.values() if child is not None)
    return found


class Containment:
    """Answers which modules contain a given one, in time that sharing does not multiply."""

    def __init__(self) -> None:
        self._parents: dict[int, list[int]] = {}
        self._seen: set[int] = set()

    def learn(self, modules: Iterable[Module]) -> None:
        for module in descendants(modules, self._seen):
            for child in module._modules.values():
                self._parents.setdefault(id(child), []).append(id(module))

    def around(self, modules: Iterable[Module]) -> set[int]:
        reached = list(map(id, modules))
        seen = set(reached)
        for key in reached:
            reached += (parent for parent in self._parents.get(key, ()) if parent not in seen)
            seen.update(self._parents.get(key, ()))
        return seen
