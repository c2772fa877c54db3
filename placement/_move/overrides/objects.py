"""Calls the `to` of objects that are no modules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple
from weakref import finalize, getweakrefs, ref

from placement._move.overrides import calls
from placement._move.overrides.converter import Converter
from placement._move.overrides.intercept import InterceptTo
from placement._move.overrides.lineage import KeepParameters, Lineage
from placement._move.overrides.scratch import ScratchCopies
from placement._move.rollback.undo import Undo
from placement._move.rules.hooks import hooks_in, named_by
from placement._walk.contents import Contents
from placement._walk.graph import Graph
from placement._walk.identity import NOTHING, IdentityDict, IdentitySet, Replacements, Things
from placement._walk.leaf import Role
from placement._walk.paths import Paths
from placement._walk.type_info import OBJECT, RECORD, TYPES
from placement._walk.walk import Ownership, walk


class ResultsToCast(NamedTuple):
    """What some objects' `to` returned, which `dtype=` has yet to apply to."""

    results: Replacements
    built: Ownership | None
    leave: Things = NOTHING
    warn_if_rounded: Things = NOTHING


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
        if original in self._owners:
            mode = InterceptTo(converter, self._lineage, knows_dtype=False)
        else:
            converter.copier.wait()  # nothing will intercept its reads
        # It may move a module that it does not hold, but that was passed beside it.
        watching = mode or (KeepParameters(self._lineage) if self._lineage.parameters else None)
        goal = converter.goal if self._gets_dtype(original) else converter.goal.uncast()
        non_blocking = (
            converter.copier.non_blocking and goal.device == converter.copier.target.torch_device
        )
        result = calls.call_to(copy, original, goal, non_blocking, watching)
        return copy if result is None else result

    def _gets_dtype(self, original: object) -> bool:
        """An owner of modules may know better than we which of its parts bear a cast."""
        own_to = TYPES[type(original)].own_to
        return bool(
            self._is_cast(original) and original in self._owners and own_to and own_to.takes_dtype
        )

    def _is_cast(self, original: object) -> bool:
        return bool(self._converter.goal.dtype) and original not in self._converter.keeps_dtype

    def to_cast(self, results: Replacements) -> list[ResultsToCast]:
        groups: dict[tuple[bool, bool], Replacements] = {}
        for original in filter(self._is_cast, results):
            kind = original in self._owners, self._gets_dtype(original)
            groups.setdefault(kind, IdentityDict())[original] = results[original]
        built = Ownership(self._not_copied)
        return [
            ResultsToCast(group, built, *self._left_alone([*group.values()], got_dtype))
            if are_owners
            else ResultsToCast(group, built if self._not_copied else None)
            for (are_owners, got_dtype), group in groups.items()
        ]

    def _left_alone(self, results: Sequence[Any], got_dtype: bool) -> tuple[Things, Things]:
        """The helper objects, and all the data, that `to` had no use for."""
        after, roots, sent = walk(*results), IdentitySet(results), self._converter.sent
        tensors = () if got_dtype else after.tensors()
        moved = IdentitySet(t for t in tensors if t not in self._behind or t in sent)
        models = [*after.modules, *after.optimizers, *after.referenced]
        in_use = after.above(moved, lambda holder: holder not in roots) | roots
        in_use |= after.above(models, lambda holder: TYPES[type(holder)].kind == RECORD)
        helpers = IdentitySet(
            thing
            for thing in after.objects.values()
            if thing not in in_use
            if (info := TYPES[type(thing)]).kind in (RECORD, OBJECT) and not info.container
        )
        data = IdentitySet(leaf.tensor for leaf in after.leaves.values() if leaf.role is Role.DATA)
        return helpers, data - moved


def _is_tied_down(thing: object) -> bool:
    """Whether a copy would go on using the original through a closure, or outlive its finaliser."""
    if any(type(r) is ref and isinstance(r.__callback__, finalize) for r in getweakrefs(thing)):
        return True
    functions = [part for part in Contents(thing).values if type(part) in (FunctionType, partial)]
    return bool(functions) and thing in named_by(functions)
