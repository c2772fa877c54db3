"""What a walk found, and what holds what."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from placement._core.torch_facts import is_on_meta
from placement._walk.access import MANAGED
from placement._walk.identity import IdentitySet, Things
from placement._walk.leaf import Leaf, Role
from placement._walk.type_info import MODULE, TYPES

Link = tuple[Any, int, Any]  # holder (None for a root), how, key
Passable = Callable[[Any], bool]


class Note(NamedTuple):
    """An attribute in which an object says what its device or dtype is."""

    holder: Any
    name: str
    value: Any


class Graph:
    """Only the walk writes to it. Everything is in order of discovery.

    The first three tables are filled in the walk's hot loop, so they are keyed by bare ids. That
    is safe because `objects` and `leaves` hold each object alive.
    """

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.roots = roots
        self.objects: dict[int, Any] = {}
        self.links: dict[int, list[Link]] = {}
        self.leaves: dict[int, Leaf] = {}
        self.in_place: Things = IdentitySet()  # to be changed, not copied
        self.arrays: list[Any] = []
        self.with_own_to: list[Any] = []  # not entered, since that method moves them
        self.state_dicts: Things = IdentitySet()  # mappings with torch's `_metadata`
        self.notes: list[Note] = []
        self.modules: list[Module] = []
        self.unregistered: IdentitySet[Module] = IdentitySet()  # in another's plain attributes
        self.optimizers: list[Optimizer] = []
        self.referenced: list[Module | Optimizer] = []  # by a plain object, so not entered

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self.links or id(thing) in self.leaves

    def everything(self) -> Things:
        return IdentitySet([*self.objects.values(), *self.tensors()])

    def tensors(self) -> list[Tensor]:
        return [leaf.tensor for leaf in self.leaves.values()]

    def leaf_of(self, thing: object) -> Leaf | None:
        return self.leaves.get(id(thing))

    def links_to(self, thing: object) -> list[Link]:
        """Empty for a tensor that is only a parameter or buffer."""
        return self.links.get(id(thing), [])

    def data(self) -> list[Tensor]:
        """The tensors in items and attributes, as opposed to those only in torch's own tables."""
        return [
            leaf.tensor
            for key, leaf in self.leaves.items()
            if key in self.links and leaf.role is not Role.OPTIMIZED
        ]

    def gradients(self) -> dict[int, Leaf]:
        """Those that move with their tensors. Each one's holder is that tensor."""
        owners = (Role.WEIGHT, Role.TRAINED, Role.OPTIMIZED)
        return {
            id(grad): Leaf(grad, leaf.role, leaf.tensor, "grad")
            for leaf in self.leaves.values()
            if (leaf.role in owners or leaf.is_registered) and leaf.tensor.is_leaf
            if (grad := leaf.tensor.grad) is not None
        }

    def reached_by_torch(self) -> Things:
        """The modules that `Module.to` comes to: the outermost, and those registered in them."""
        if not self.unregistered:
            return IdentitySet(self.modules)
        return self.below((m for m in self.modules if self.owner_of(m) is None), by=(MANAGED,))

    def templates(self) -> IdentitySet[Tensor]:
        """The tensors on `meta` that a module holds but `Module.to` would never come to."""
        candidates = self.leaves.keys() if self.unregistered else self.leaves.keys() & self.links
        on_meta = [self.leaves[key] for key in candidates if is_on_meta(self.leaves[key].tensor)]
        if not (on_meta and self.modules):
            return IdentitySet()
        held, reached = self.below(self.modules), self.reached_by_torch()
        return IdentitySet(
            leaf.tensor
            for leaf in on_meta
            if (leaf.holder not in reached if leaf.is_registered else leaf.tensor in held)
        )

    def path_to(self, thing: object) -> Iterator[Any]:
        """The holders on the first way that was found from a root to `thing`, the nearest first."""
        while (thing := self.links[id(thing)][0][0]) is not None:
            yield thing

    def owners_of(self, thing: object) -> Iterator[Module]:
        return (holder for holder in self.path_to(thing) if TYPES[type(holder)].kind == MODULE)

    def owner_of(self, thing: object) -> Module | None:
        return next(self.owners_of(thing), None)

    def above(self, things: Iterable[Any], through: Passable = lambda _: True) -> Things:
        """`things`, and whatever holds them by way of holders that are `through`."""
        reached = list(things)
        seen = IdentitySet(reached)
        for thing in reached:
            holders = [link[0] for link in self.links_to(thing)]
            if (leaf := self.leaf_of(thing)) and leaf.is_registered:
                holders.append(leaf.holder)
            for holder in holders:
                if holder is not None and holder not in seen and through(holder):
                    seen.add(holder)
                    reached.append(holder)
        return seen

    def below(
        self, things: Iterable[Any], through: Passable = lambda _: True, by: Collection[int] = ()
    ) -> Things:
        """`things`, and whatever they hold that is `through`; with `by`, only in those ways."""
        reached = list(things)
        seen = IdentitySet(reached)
        parts: dict[int, list[Any]] = {}
        for key, links in self.links.items() if reached else ():
            for holder, how, _ in links:
                if not by or how in by:
                    parts.setdefault(id(holder), []).append(self.objects[key])
        for thing in reached:
            for part in parts.get(id(thing), ()):
                if part not in seen and through(part):
                    seen.add(part)
                    reached.append(part)
        return seen


def registered_in(module: Module) -> list[tuple[str, Tensor]]:
    """A module's own parameters and buffers."""
    tables = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in tables if tensor is not None]


def children_of(modules: Iterable[Module]) -> list[Module]:
    return [child for module in modules for child in module._modules.values() if child is not None]


def descendants(modules: Iterable[Module], seen: Things | None = None) -> list[Module]:
    """`modules` and all that is registered in them, less those in `seen`, which gains the rest."""
    seen = IdentitySet() if seen is None else seen
    found, waiting = [], list(modules)
    for module in waiting:
        if module not in seen:
            seen.add(module)
            found.append(module)
            waiting += children_of([module])
    return found


class Containment:
    """Answers which modules contain a given one, in time that sharing does not multiply."""

    def __init__(self) -> None:
        self._parents: dict[int, list[Module]] = {}
        self._seen: Things = IdentitySet()

    def learn(self, modules: Iterable[Module]) -> None:
        for module in descendants(modules, self._seen):
            for child in children_of([module]):
                self._parents.setdefault(id(child), []).append(module)

    def around(self, modules: Iterable[Module]) -> Things:
        reached = list(modules)
        seen = IdentitySet(reached)
        for module in reached:
            parents = [each for each in self._parents.get(id(module), ()) if each not in seen]
            seen.update(parents)
            reached += parents
        return seen
