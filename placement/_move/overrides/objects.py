"""Calls the `to` of objects that are no modules."""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any, NamedTuple
from weakref import finalize, getweakrefs, ref

from placement._move.overrides import calls
from placement._move.overrides.converter import Converter
from placement._move.overrides.dtypes import DtypesBefore
from placement._move.overrides.intercept import InterceptTo
from placement._move.overrides.lineage import KeepParameters, Lineage
from placement._move.overrides.scratch import ScratchCopies
from placement._move.rollback.undo import Undo
from placement._move.rules.hooks import hooks_in, named_by
from placement._walk.contents import Contents
from placement._walk.graph import Graph
from placement._walk.identity import NOTHING, IdentityDict, IdentitySet, Replacements, Things
from placement._walk.paths import Paths
from placement._walk.type_info import RECORD, TYPES
from placement._walk.walk import Ownership, walk


class ResultsToCast(NamedTuple):
    """What some objects' `to` returned, which has no way to take a dtype."""

    results: Replacements
    built: Ownership | None
    leave: Things = NOTHING  # a pipeline's own parts, which are to it what plain attributes are


class ObjectsWithTo:
    """The roots of `behind`. They go together, so that what they share is copied once."""

    def __init__(self, behind: Graph, converter: Converter, lineage: Lineage) -> None:
        self._behind, self._converter, self._lineage = behind, converter, lineage
        self._owners = behind.above(behind.modules)  # such as a pipeline
        self._not_copied = IdentitySet(filter(_is_tied_down, behind.roots))
        if behind.modules:
            self._not_copied.update(named_by(hooks_in(behind)) & behind.objects.values())

    def run(self, undo: Undo, paths: Paths, *, may_fail: bool) -> Replacements:
        """What each one's `to` made of it."""
        in_place = self._behind.in_place | self._not_copied
        if in_place:
            undo.save_exposed(self._behind)
            undo.save_holders(t for t in self._not_copied if t not in self._behind.in_place)
        scratch, results = ScratchCopies(self._behind, in_place), IdentityDict[Any, Any]()
        for original in self._behind.roots:
            try:
                results[original] = self._call_to(scratch.of(original), original)
            except Exception as error:
                if not may_fail:
                    raise
                calls.excuse(error, original, paths)
        return IdentityDict(
            zip(results, scratch.without_untouched([*results.values()]), strict=True)
        )

    def _call_to(self, copy: Any, original: Any) -> Any:
        converter, mode = self._converter, None
        goal = converter.goal.sparing(original, converter.keeps_dtype)
        if original in self._owners:
            mode = InterceptTo(converter, self._lineage, knows_dtype=_takes_dtype(original))
        else:
            converter.copier.wait()  # nothing will intercept its reads
        # It may move a module that it does not hold, but that was passed beside it.
        is_watched = self._lineage.parameters or converter.named
        watching = mode or (KeepParameters(self._lineage, converter.named) if is_watched else None)
        non_blocking = (
            converter.copier.non_blocking and goal.device == converter.copier.target.torch_device
        )
        goal = goal if _takes_dtype(original) else goal.uncast()
        named = DtypesBefore(copy, converter.named.__contains__) if converter.named else None
        result = calls.call_to(copy, original, goal, non_blocking, watching)
        if named:
            named.restore(converter.goal, result)
        return copy if result is None else result

    def to_cast(self, results: Replacements) -> list[ResultsToCast]:
        """Return the results that a cast is to follow. A `to` that takes a dtype decides alone."""
        owners: Replacements = IdentityDict()
        data: Replacements = IdentityDict()
        for original, result in results.items() if self._converter.goal.dtype else ():
            if not (_takes_dtype(original) or original in self._converter.keeps_dtype):
                (owners if original in self._owners else data)[original] = result
        built = Ownership(self._not_copied)
        groups = [ResultsToCast(data, built if self._not_copied else None)] if data else []
        return groups + ([ResultsToCast(owners, built, _own_parts(owners))] if owners else [])


def _takes_dtype(thing: object) -> bool:
    own_to = TYPES[type(thing)].own_to
    return bool(own_to and own_to.takes_dtype)


def _own_parts(owners: Replacements) -> Things:
    """Return all that these hold but their modules and optimizers, and what holds those."""
    graph = walk(*owners.values())
    models = [*graph.modules, *graph.optimizers, *graph.referenced]
    around = graph.above(models, lambda holder: TYPES[type(holder)].kind == RECORD)
    return graph.everything() - [*graph.roots, *around, *graph.below(models), *_weights(graph)]


def _weights(graph: Graph) -> list[Any]:
    return [leaf.tensor for leaf in graph.leaves.values() if leaf.is_registered]


def _is_tied_down(thing: object) -> bool:
    """Whether a copy would go on using the original through a closure, or outlive its finaliser."""
    if any(type(r) is ref and isinstance(r.__callback__, finalize) for r in getweakrefs(thing)):
        return True
    functions = [part for part in Contents(thing).values if type(part) in (FunctionType, partial)]
    return bool(functions) and thing in named_by(functions)
