"""What becomes of the things in a graph that are no tensors."""

from __future__ import annotations

from types import GeneratorType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from placement._errors import warn_once
from placement._move.goal import Goal
from placement._move.request import Request
from placement._render import printable
from placement._walk.graph import Graph, Note
from placement._walk.identity import IdentitySet, Things
from placement._walk.paths import Paths
from placement._walk.type_info import TYPES
from placement._walk.walk import walk

_SOURCES_OF_BATCHES = (DataLoader, _BaseDataLoaderIter, Dataset, GeneratorType)


def arrays_to_convert(graph: Graph, request: Request) -> list[Any]:
    """One that was passed on its own always becomes a tensor."""
    if not graph.arrays:
        return []
    from placement._move.transfer.arrays import holds_numbers  # which imports NumPy

    roots, in_containers = IdentitySet(graph.roots), request.options.arrays
    arrays = filter(request.may_change, graph.arrays)
    return [a for a in arrays if a in roots or (in_containers and holds_numbers(a))]


def new_notes(graph: Graph, request: Request, keeps_dtype: Things) -> list[Note]:
    """Where we pass over another library's `.to`, we update what it would have."""
    notes, goal = [], request.goal
    for holder, name, old in graph.notes:
        is_dtype = isinstance(old, torch.dtype)
        if is_dtype and not (old.is_floating_point and holder not in keeps_dtype):
            continue
        new = goal.dtype if is_dtype else goal.device
        if new is None or new == old or not request.may_change(holder):
            continue
        if request.options.skip_keys and not is_dtype:
            skipped = (tensor for tensor in walk(holder).data() if tensor not in graph)
            if any(map(goal.moves, skipped)):
                new = None  # it is on no one device now
        notes.append(Note(holder, name, new))
    return notes


def warn_of_referenced(graph: Graph, goal: Goal, paths: Paths) -> None:
    if not graph.referenced:
        return
    inside = walk(*graph.referenced)
    leaves = (leaf for leaf in inside.leaves.values() if not leaf.is_at_home)
    left_behind = inside.above(leaf.tensor for leaf in leaves if goal.differs(leaf.tensor))
    for module in left_behind & graph.referenced:
        path, kind = paths.of(module), printable(type(module).__name__)
        warn_once(
            (path, kind),
            f"{path} (a {kind}) stays where it is, because the object that holds it may merely "
            "refer to it. Pass it to to_device itself, or name it in skip_keys=.",
        )
        return


def warn_if_a_source_of_batches(root: object) -> None:
    if issubclass(type(root), _SOURCES_OF_BATCHES) and not TYPES[type(root)].moves_itself(root):
        kind = printable(type(root).__name__)
        warn_once(
            ("loader", kind),
            f"This {kind} comes back unchanged, because its batches don't exist yet. "
            "Iterate over prefetch(loader), or call to_device on each batch.",
        )
