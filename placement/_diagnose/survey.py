"""Sorts an object's tensors by what a move does with them, by the same walk that moves them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from placement._core.render import Bar, Table, format_bytes
from placement._diagnose.memory.storages import Storage, facts_of, parts_of, read, storages_of
from placement._diagnose.purposes import placed_on_purpose
from placement._walk.graph import Graph
from placement._walk.leaf import Leaf, Role
from placement._walk.paths import Paths
from placement._walk.walk import Reach, walk

ROWS_SHOWN = 12
ODD_ONES_NAMED = 5
# The marks, in the order in which they are shown.
_MARKS = _STRAY, _LEFT, _MEANT, _PLAIN, _AT_HOME = (
    "stray",
    "left by a move",
    "placed here",
    "",
    "belongs here",
)


def every_tensor(graph: Graph) -> dict[int, Leaf]:
    """Parameters and buffers first, then data, what optimizers optimize, and gradients."""

    def rank(entry: tuple[int, Leaf]) -> tuple[bool, ...]:
        leaf = entry[1]
        return leaf.role is Role.LEFT, not leaf.is_registered, leaf.role is Role.OPTIMIZED

    ordered = dict(sorted(graph.leaves.items(), key=rank))
    return ordered | {key: leaf for key, leaf in graph.gradients().items() if key not in ordered}


def left_behind(graph: Graph) -> set[int]:
    """The ids of the tensors that a move leaves where they are."""
    left = {key for key, leaf in every_tensor(graph).items() if leaf.role is Role.LEFT}
    moving = (leaf for key, leaf in graph.leaves.items() if key not in left)
    return (
        left
        if all(read(leaf.tensor, "device").type == "meta" for leaf in moving)
        else left | graph.templates().ids
    )


class Entry(NamedTuple):
    """It holds no tensor, since a notebook keeps every report that it has shown."""

    path: str
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    mark: str
    is_weight: bool


class Survey:
    def __init__(self, thing: object, name: str | None) -> None:
        """`name` is the caller's own for `thing`."""
        graph = walk(thing, reach=Reach.SEEN)
        paths, left, meant = Paths(graph), left_behind(graph), placed_on_purpose(graph)
        self._root = paths.verbatim(thing)
        self._name = name or self._root
        self.entries: list[Entry] = []
        self._storages: dict[int, Storage] = {}
        for key, leaf in every_tensor(graph).items():
            tensor = leaf.tensor
            marks = {_LEFT: key in left, _AT_HOME: leaf.is_at_home, _MEANT: key in meant}
            mark = next(filter(marks.get, marks), _PLAIN)
            is_trained = leaf.is_registered or leaf.role in (Role.TRAINED, Role.OPTIMIZED)
            facts = *facts_of(tensor), _bytes_of(tensor)
            self.entries.append(
                Entry(paths.verbatim(tensor), *facts, mark, is_trained and key in graph.leaves)
            )
            self._storages |= storages_of(tensor)
        self._not_entered = [self.spelled(paths.of(module)) for module in graph.referenced]

    def spelled(self, path: str) -> str:
        return self._name + path.removeprefix(self._root)

    def _marked(self, *marks: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.mark in marks]

    def moving(self) -> list[Entry]:
        return self._marked(_PLAIN, _MEANT, _AT_HOME)

    def home(self) -> torch.device:
        """Where most of it is. Weights count first, and CPU scalars last."""
        counted = self._marked(_PLAIN) or self._marked(_MEANT)
        weights = [entry for entry in counted if entry.is_weight]
        solid = [entry for entry in counted if entry.shape or entry.device.type != "cpu"]
        groups = _by_device(weights or solid or counted or self.moving() or self.entries)

        def claim(device: torch.device) -> tuple[int, bool, int]:
            return len(groups[device]), device.type != "cpu", sum(e.nbytes for e in groups[device])

        return max(groups, key=claim)

    def elsewhere(self) -> list[Entry]:
        home = self.home()
        return [entry for entry in self._marked(_PLAIN, _MEANT) if entry.device != home]

    def not_entered_note(self) -> str:
        named = ", ".join(self._not_entered[:ODD_ONES_NAMED])
        return named and f"Merely referred to, so not entered: {named}."

    def tables(self) -> tuple[Table, Table]:
        return self._totals(), self._details()

    def _totals(self) -> Table:
        groups = _by_device(self.entries)
        sizes = {d: sum(s.nbytes for s in self._storages.values() if s.device == d) for d in groups}
        rows: list[list[str | Bar]] = [
            [str(device), f"{len(entries):,}", share(sizes[device], sum(sizes.values()))]
            for device, entries in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]
        return Table(("device", "tensors", "size"), rows)

    def _details(self) -> Table:
        home = self.home()

        def marked(entry: Entry) -> Entry:
            if entry.mark not in (_PLAIN, _MEANT):
                return entry
            return entry._replace(mark=_PLAIN if entry.device == home else entry.mark or _STRAY)

        def rank(entry: Entry) -> int:
            is_harmless = entry.mark == _LEFT and entry.device == home
            return len(_MARKS) if is_harmless else _MARKS.index(entry.mark)

        ordered = sorted(map(marked, self.entries), key=rank)
        shown = [
            [
                _shortened(self.spelled(entry.path)),
                str(entry.device),
                str(entry.dtype).removeprefix("torch."),
                str(list(entry.shape)),
                format_bytes(entry.nbytes),
                entry.mark,
            ]
            for entry in ordered[:ROWS_SHOWN]
        ]
        left = len(self._marked(_LEFT))
        notes = [
            more_note(len(ordered) - len(shown)),
            f"A move leaves {left:,}, unless an own `to` or `_apply` takes them." if left else "",
            self.not_entered_note(),
        ]
        headers = ("path", "device", "dtype", "shape", "size", "")
        return Table(headers, shown, " ".join(filter(None, notes)))


def share(size: int, whole: int) -> Bar:
    fraction = size / (whole or 1)
    return Bar(f"{format_bytes(size)} ({fraction:.0%})", fraction)


def more_note(hidden: int) -> str:
    return f"... and {hidden:,} more; iterate to see them all." if hidden > 0 else ""


def _bytes_of(tensor: Tensor) -> int:
    """Of its own elements, which may be fewer than its storage has."""
    parts = parts_of(tensor)
    if read(tensor, "is_nested") and parts:
        return tensor.numel() * tensor.element_size()
    is_dense = parts and read(tensor, "layout") is torch.strided
    facts = map(facts_of, [tensor] if is_dense else parts)
    return sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in facts)


def _by_device(entries: list[Entry]) -> dict[torch.device, list[Entry]]:
    groups: dict[torch.device, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.device, []).append(entry)
    return groups


def _shortened(path: str) -> str:
    return path if len(path) <= 80 else f"{path[:30]}...{path[-47:]}"
