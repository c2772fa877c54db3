"""Moves the objects that have a `to` of their own and are no modules."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from types import FunctionType
from typing import Any
from weakref import finalize, getweakrefs, ref

from placement._move.overrides import calls
from placement._move.overrides.converter import Converter, Rerouted
from placement._move.overrides.scratch import Drafts
from placement._move.rules import casts
from placement._move.rules.hooks import hooks_in, named_by
from placement._walk.contents import Contents
from placement._walk.leaf import Role
from placement._walk.type_info import OBJECT, RECORD, TYPES
from placement._walk.walk import Reach, Walk


class SelfMovers:
    """All of them are looked at together, so that what they share is walked and copied once."""

    def __init__(self, originals: list[Any], converter: Converter, uncast: Collection[Any]) -> None:
        self._originals, self._converter = originals, converter
        behind = self._behind = Walk(*originals, leave=calls.running.ids, reach=Reach.EXPOSED)
        converter.copier.own(behind)
        converter.paths.include(behind)
        self.owners = behind.above(map(id, behind.modules))  # those that have modules behind them
        self.in_place = {id(original) for original in originals if _is_tied_down(original)}
        if behind.modules:
            self.in_place |= named_by(hooks_in(behind)) & behind.objects.keys()
        behind.in_place |= self.in_place
        if behind.in_place:
            converter.undo.save_exposed(behind)
        if behind.modules:
            # They are cast on their way, as a model may not fit on the device uncast.
            weights = {key: leaf for key, leaf in behind.leaves.items() if leaf.is_registered}
            converter.known = behind.gradients() | weights | converter.known
            casts.exempt(behind, converter.copier, uncast)

    def move(self, *, may_fail: bool) -> dict[int, Any]:
        """What each one's `to` made of it, by the original's id."""
        converter, copier = self._converter, self._converter.copier
        drafts, results = Drafts(self._behind), {}
        for original in self._originals:
            mode = Rerouted(converter, told=False) if id(original) in self.owners else None
            dtype = copier.dtype if self.is_told(original) else None
            draft = drafts.of(original)
            try:
                result = calls.call_to(draft, copier, mode, original=original, dtype=dtype)
            except Exception as error:
                if not may_fail:
                    raise
                calls.excuse(error, original, copier, converter.paths)
            else:
                results[id(original)] = draft if result is None else result
        if converter.undo.modules:
            converter.hand_back()
        return dict(zip(results, drafts.without_untouched(list(results.values())), strict=True))

    def is_told(self, original: object) -> bool:
        """An owner of modules may know better than we which of its parts bear a cast."""
        own_to, copier = TYPES[type(original)].own_to, self._converter.copier
        is_cast = copier.dtype and id(original) not in copier.never_cast
        return bool(is_cast and id(original) in self.owners and own_to and own_to.takes_dtype)

    def left_alone(self, results: list[Any], *, told: bool) -> tuple[set[int], set[int]]:
        """The ids of the helper objects, and of all the tensors, that `to` had no use for."""
        after, roots = Walk(*results), set(map(id, results))
        asked, old = self._converter.asked, self._behind.leaves
        moved = {k for k in after.leaves if (k not in old or k in asked) and not told}
        in_use = after.above(moved, lambda holder: id(holder) not in roots)
        models = map(id, (*after.modules, *after.optimizers, *after.referenced))
        in_use |= after.above(models, lambda holder: TYPES[type(holder)].kind == RECORD)
        helpers = {
            key
            for key, thing in after.objects.items()
            if key not in in_use and key not in roots
            if (info := TYPES[type(thing)]).kind in (RECORD, OBJECT) and not info.container
        }
        return helpers, {k for k, f in after.leaves.items() if f.role is Role.DATA} - moved


def _is_tied_down(thing: object) -> bool:
    """Whether a copy would go on using the original through a closure, or outlive its finaliser."""
    if any(type(r) is ref and isinstance(r.__callback__, finalize) for r in getweakrefs(thing)):
        return True
    functions = [part for part in Contents(thing).values if type(part) in (FunctionType, partial)]
    return bool(functions) and id(thing) in named_by(functions)
