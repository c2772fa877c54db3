"""Copies of objects for their own `to` to work on, since many such methods work in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from placement._move.rebuild import rebuild
from placement._walk import access
from placement._walk.contents import Contents
from placement._walk.type_info import BACK_REFERENCE, OBJECT, RECORD, TYPES
from placement._walk.walk import Walk


class Drafts:
    """Each root is copied with its containers, its records, and its parts that have a `to`.

    Any other object may be someone else's, so the copy shares it, as it does whatever
    `behind` has in place. `behind` is used up.
    """

    def __init__(self, behind: Walk) -> None:
        self._behind = behind
        roots = [id(root) for root in behind.roots if id(root) not in behind.in_place]
        self._copied = behind.below(roots, lambda x: id(x) not in behind.in_place and _is_copied(x))
        behind.in_place = behind.objects.keys() - self._copied
        mutable = [key for key in self._copied if not TYPES[type(behind.objects[key])].is_rebuilt]
        self._drafts, _ = rebuild(behind, {}, also=mutable)
        for key in roots:
            draft = self._drafts.setdefault(key, behind.objects[key])
            # Its own `__copy__` may know of more that such a method writes to.
            if hasattr(getattr(type(draft), "__copy__", None), "__code__"):
                self._drafts[key] = draft.__copy__()
        self._contents = {key: Contents(self._drafts[key]) for key in mutable}

    def of(self, original: object) -> Any:
        return self._drafts.get(id(original), original)

    def without_untouched(self, results: Sequence[Any]) -> list[Any]:
        """The results, with the original back in place of each copy that nothing was done to."""
        behind = self._behind
        touched = [key for key, contents in self._contents.items() if _is_touched(contents)]
        changed = behind.above(touched, lambda holder: id(holder) in self._copied)
        originals = {id(d): behind.objects[k] for k, d in self._drafts.items() if k not in changed}
        if len(self._drafts) > len(behind.roots) and originals:
            after = Walk(*results)
            rebuilt = {key for key, each in after.objects.items() if TYPES[type(each)].is_rebuilt}
            after.in_place = after.objects.keys() - originals.keys() - rebuilt
            originals, edits = rebuild(after, originals)
            for edit in edits:
                access.write(*edit)
        return [originals.get(id(result), result) for result in results]


def _is_copied(thing: object) -> bool:
    info = TYPES[type(thing)]
    if info.kind == BACK_REFERENCE:
        return True
    is_part = info.kind == RECORD or (info.kind == OBJECT and hasattr(type(thing), "to"))
    return is_part and access.is_copyable(type(thing))


def _is_touched(contents: Contents) -> bool:
    # What keeps its state in C cannot be compared.
    return contents.has_changed() or not access.is_copyable(type(contents.holder))
