"""Moves a finished whole together with its placed parts, each by its own options."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from placement._errors import warn_once
from placement._move.pipeline import Move, Scope
from placement._move.rollback.transaction import Transaction, transact
from placement._render import printable
from placement._select.chooser import global_chooser
from placement._walk.marks import OPTIONS
from placement._walk.type_info import MODULE, TYPES
from placement._walk.walk import Ownership, Walk


class Options(NamedTuple):
    device_id: Any
    dtype: torch.dtype | None
    direct: bool
    skip_keys: frozenset[Any]
    keep_dtype: frozenset[Any] = frozenset()


class Construction:
    def __init__(self, own: Options, outer: Construction | None) -> None:
        self.own = self.options = own
        self.has_id = own.device_id is not None
        self.differs_from_whole = bool(self.has_id or own.dtype or own.skip_keys or own.keep_dtype)
        self.in_place = self.stands_aside = False
        self.borrowed: Collection[int] = ()
        if outer:
            around = outer.options
            self.options = Options(
                own.device_id if self.has_id else around.device_id,
                own.dtype or around.dtype,
                own.direct or (around.direct and not self.has_id),
                own.skip_keys | around.skip_keys,
                own.keep_dtype | around.keep_dtype,
            )


_Part = tuple[Construction, Any]


def move_alone(construction: Construction, built: Any, cast_only: bool = False) -> Any:
    return transact(partial(_move, [(construction, built)], (), cast_only=cast_only))[0]


def move_whole(whole: Construction, built: Any, parts: list[_Part]) -> Any:
    def work(transaction: Transaction) -> Any:
        apart = _parts_to_move_apart(whole, built, parts)
        # A part may point back at the whole, or at another part.
        separate = {id(built), *(id(thing) for _, thing in apart)}
        settled: set[int] = set()
        for group in _by_options(apart):
            things = [thing for _, thing in group]
            others = separate - set(map(id, things))
            if not group[0][0].stands_aside:
                _move(group, settled | others, transaction)
            contents = Walk(*things, built=_ownership(group), leave=others)
            settled.update(contents.objects, contents.leaves)
        return built if whole.stands_aside else _move([(whole, built)], settled, transaction)[0]

    return transact(work)


def _by_options(parts: list[_Part]) -> list[list[_Part]]:
    """Parts that move alike move together, so that what they share is walked once."""
    groups: dict[object, list[_Part]] = {}
    for part, thing in parts:
        device_id, *options = part.options
        key = None if part.stands_aside else (global_chooser.destination(device_id), *options)
        groups.setdefault(key, []).append((part, thing))
    return list(groups.values())


def _ownership(parts: list[_Part]) -> Ownership:
    in_place = {id(thing) for part, thing in parts if part.in_place}
    return Ownership(in_place, {key for part, _ in parts for key in part.borrowed})


def _move(
    parts: list[_Part], leave: Collection[int], transaction: Transaction, cast_only: bool = False
) -> list[Any]:
    device_id, dtype, _, skip_keys, keep_dtype = parts[0][0].options
    copier = transaction.copier(global_chooser.destination(device_id), dtype, cast_only=cast_only)
    scope = Scope(skip_keys, keep_dtype, built=_ownership(parts), leave=leave)
    copies = len(copier.copies)
    moved = Move([thing for _, thing in parts], copier, scope, transaction).run()
    for part, thing in parts if len(copier.copies) > copies else ():
        if part.in_place and id(thing) not in leave:
            _warn_if_it_has_its_own_to(thing)
    return moved


def _warn_if_it_has_its_own_to(thing: object) -> None:
    # Such a method may build a new instance, which would be placed in its turn, without end.
    info = TYPES[type(thing)]
    if info.kind != MODULE and info.moves_itself(thing):
        kind = printable(type(thing).__qualname__)
        warn_once(
            ("placed with a to", kind),
            f"@place moves all that a {kind} holds, and does not call {kind}.to. To have that "
            "called, put @place on a function that returns one.",
        )


def _parts_to_move_apart(whole: Construction, built: Any, parts: list[_Part]) -> list[_Part]:
    """Those with options of their own, and those that the whole's move would not reach."""
    if whole.stands_aside:
        return parts
    ownership = _ownership([(whole, built)])
    walk = Walk(built, skip_keys=whole.options.skip_keys, built=ownership)
    # A part may also have been handed in, or deep-copied. Its class still has its options.
    known = {id(built), *(id(thing) for _, thing in parts)}
    found = [
        (Construction(getattr(type(module), OPTIONS), whole), module)
        for module in reversed(walk.modules)
        if id(module) not in known and hasattr(type(module), OPTIONS)
    ]
    reached = set(map(id, walk.modules))
    everything = Walk(built, built=ownership) if parts else walk
    skipped = everything.objects.keys() - walk.objects.keys()

    def moves_apart(part: Construction, thing: object) -> bool:
        if id(thing) in skipped:
            return part.has_id
        return part.differs_from_whole or id(thing) not in reached

    return [(part, thing) for part, thing in (*found, *parts) if moves_apart(part, thing)]
