"""The general way through a move.

1. Walk, and refuse what cannot move, before anything is touched.
2. Save what it takes to put every module and optimizer back.
3. Let each passed object's own `to` and `_apply` run, on the object as it was.
4. Sweep up what they leave behind: copy each tensor once, and rebuild what holds it.
5. Call the `to` of children, whose tensors have now moved.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from placement._device import Device
from placement._errors import warn_once
from placement._move.overrides import calls
from placement._move.overrides.converter import Converter
from placement._move.overrides.destinations import Home
from placement._move.overrides.modules import Modules
from placement._move.overrides.objects import SelfMovers
from placement._move.parameters import relink
from placement._move.rebuild import rebuild
from placement._move.rollback.failure import name_culprit
from placement._move.rollback.transaction import Transaction, transact
from placement._move.rules import casts, refusals
from placement._move.rules.hooks import SharedContainers
from placement._move.transfer.copier import Copier, Trail
from placement._torch import DeviceClass
from placement._walk.leaf import Role
from placement._walk.paths import Paths
from placement._walk.walk import Ownership, Walk


class Scope(NamedTuple):
    """What a move takes along, and what it casts."""

    skip_keys: frozenset[Any] = frozenset()
    keep_dtype: frozenset[Any] = frozenset()
    arrays: bool = False
    built: Ownership | None = None  # for what `@place` has just constructed
    leave: Collection[int] = ()  # the ids of parts that have been placed already
    unasked: Collection[int] = ()  # the ids of data that plain `.to` would not have cast


def move_one(
    root: Any,
    target: Device,
    dtype: torch.dtype | None,
    non_blocking: bool,
    scope: Scope,
    trail: Trail | None,
) -> Any:
    def work(transaction: Transaction) -> list[Any]:
        copier = transaction.copier(target, dtype, non_blocking)
        move = Move([root], copier, scope, transaction)
        results = move.run()
        if trail:
            move.add_to(trail, results)
        return results

    refusals.warn_if_a_source_of_batches(root)
    return transact(work)[0]


class Move:
    def __init__(
        self,
        roots: Sequence[Any],
        copier: Copier,
        scope: Scope,
        transaction: Transaction,
        name_root: Callable[[Any], str] | None = None,
    ) -> None:
        self._roots, self._copier, self._scope = roots, copier, scope
        self._transaction, self._undo = transaction, transaction.new_undo()
        self._walk = self._collect(roots, copier)
        self._paths = Paths(self._walk, name_root)
        self._converter = Converter(copier, self._undo, self._paths)

    def run(self) -> list[Any]:
        """The roots, moved."""
        try:
            return self._run()
        except BaseException as error:
            name_culprit(error, self._copier.current, self._paths, self._copier.target)
            self._copier.current = None
            raise

    def add_to(self, trail: Trail, results: list[Any]) -> None:
        walk, copier = self._walk, self._copier
        trail.add([*walk.data().values(), *copier.sources()], copier.copies.values())
        if walk.self_movers:  # only a look inside shows what they have done
            read = Walk(*walk.self_movers, skip_keys=walk.skip_keys)
            made = Walk(*results, skip_keys=walk.skip_keys)
            trail.add(read.data().values(), made.data().values())

    def _collect(self, roots: Sequence[Any], copier: Copier, closed: Collection[int] = ()) -> Walk:
        def enters(thing: Any) -> bool:
            if issubclass(type(thing), Module):
                return not copier.target.trace_mover(thing)
            return copier.device is None or id(thing) in calls.running.ids

        skip_keys, keep_dtype, _, built, leave, _ = self._scope
        walk = Walk(
            *roots, skip_keys=skip_keys, leave=leave, closed=closed, built=built, enters=enters
        )
        casts.exempt(walk, copier, keep_dtype)
        copier.own(walk)
        return walk

    def _run(self) -> list[Any]:
        walk, copier, converter = self._walk, self._copier, self._converter
        if walk.referenced:
            refusals.warn_of_referenced(walk, copier, self._paths)
        traces = [thing for thing in walk.self_movers if issubclass(type(thing), Module)]
        if not walk.modules:
            new = self._sweep(walk, copier, self._let_move_themselves(walk, passed=True))
        else:
            new = self._run_with_modules()
        results = [new.get(id(root), root) for root in self._roots]
        if converter.replaced:
            results = self._put_in_replacements(results)
        for trace in traces:
            copier.target.trace_mover(trace)()  # type: ignore[misc]
        return results

    def _run_with_modules(self) -> dict[int, Any]:
        walk, copier, converter = self._walk, self._copier, self._converter
        if copier.device and copier.device.type != "meta":
            converter.kept |= walk.templates()
        modules = Modules(walk, converter)
        new = self._let_move_themselves(walk, passed=True)
        modules.move()
        apart = modules.homes.apart() if modules.has_own_methods else {}
        if modules.has_own_methods:  # they may have changed anything
            closed = {id(module) for group in apart.values() for module in group}
            walk = self._collect(self._roots, copier, closed)
            self._paths.include(walk)
        new = self._sweep(walk, copier, new | self._let_move_themselves(walk, passed=False))
        self._sweep_apart(apart, is_first=True)
        self._sweep_apart(modules.tell_children(), is_first=False)
        self._cast(modules.left_to_cast, self._scope._replace(built=None), self._paths.verbatim)
        return new

    def _let_move_themselves(self, walk: Walk, *, passed: bool) -> dict[int, Any]:
        """Those that were `passed`, or else those in modules' plain attributes."""
        originals = [
            thing
            for thing in walk.self_movers
            if id(thing) in self._walk.links and not issubclass(type(thing), Module)
            if (self._walk.owner_of(thing) is None) == passed
        ]
        if not originals:
            return {}
        scope, copier = self._scope, self._copier
        movers = SelfMovers(originals, self._converter, scope.skip_keys | scope.keep_dtype)
        moved = movers.move(may_fail=not passed)
        to_cast = [key for key in moved if copier.dtype and key not in copier.never_cast]
        paths = {id(moved[key]): walk.objects[key] for key in to_cast}
        groups: dict[tuple[bool, bool], list[int]] = {}
        for key in to_cast:
            kind = key in movers.owners, movers.is_told(walk.objects[key])
            groups.setdefault(kind, []).append(key)
        for (are_owners, told), keys in groups.items():
            results = [moved[key] for key in keys]
            leave, unasked = movers.left_alone(results, told=told) if are_owners else ((), ())
            built = Ownership(movers.in_place) if are_owners or movers.in_place else None
            scope = Scope(scope.skip_keys, scope.keep_dtype, False, built, leave, unasked)
            cast = self._cast(results, scope, lambda root: self._paths.verbatim(paths[id(root)]))
            moved.update(zip(keys, cast, strict=True))
        return {key: result for key, result in moved.items() if id(result) != key}

    def _cast(self, roots: list[Any], scope: Scope, name_root: Callable[[Any], str]) -> list[Any]:
        """For what has moved itself, and knows nothing of `dtype=`."""
        if not roots:
            return []
        caster = self._transaction.copier(self._copier.target, self._copier.dtype, cast_only=True)
        caster.never_cast |= self._copier.never_cast
        return Move(roots, caster, scope, self._transaction, name_root).run()

    def _sweep(
        self, walk: Walk, copier: Copier, new: dict[int, Any], *, only_old: bool = True
    ) -> dict[int, Any]:
        """Move what is still astray. Returns `new`, with all that has been replaced."""
        converter, first = self._converter, self._walk
        strays: dict[int, Tensor] = {}
        states = []
        for key, tensor in walk.data().items():
            leaf = walk.leaves[key]
            # What an own method has made or put somewhere, it has put there on purpose.
            is_left = key in first.leaves or key in converter.uncast or not only_old
            if not is_left or key in converter.settled or leaf.role is Role.WEIGHT:
                continue
            if key in converter.kept and (tensor.is_meta or leaf.role is Role.TRAINED):
                continue
            if leaf.role is Role.TRAINED:
                converter.move_in_place(tensor, copier)
            elif isinstance(leaf.holder, Tensor) and walk.modules and not leaf.is_at_home:
                states.append(leaf)
            elif copier.changes(tensor) and not leaf.is_at_home:
                strays[key] = tensor
        for leaf in states:  # an optimizer's state goes where its parameter is now
            parameter = converter.replaced.get(id(leaf.holder), leaf.holder)
            if copier.differs(parameter):
                is_cast = parameter.dtype is copier.dtype and copier.casts(leaf.tensor)
                state = leaf.tensor.to(parameter.device, copier.dtype if is_cast else None)
                new.update({} if state is leaf.tensor else {id(leaf.tensor): state})
            elif copier.changes(leaf.tensor):
                strays[id(leaf.tensor)] = leaf.tensor
        if copier.dtype:
            plain = {k for k in strays if walk.leaves[k].role is Role.ATTRIBUTE}
            attributes = (t for k, t in strays.items() if k in plain or k in self._scope.unasked)
            casts.warn_if_rounded(filter(copier.casts, attributes), walk, copier, self._paths)

        converted = self._convert_arrays(walk) if walk.arrays else {}
        copier.copy_all(strays | {id(t): t for t in converted.values() if copier.changes(t)})
        new |= {key: copier.copies[key] for key, t in strays.items() if copier.copies[key] is not t}
        new |= {key: copier.copies.get(id(tensor), tensor) for key, tensor in converted.items()}
        notes = [note for note in _stale_notes(walk, copier) if id(note[0]) in first.links]
        shared = SharedContainers(walk, is_owned=bool(self._scope.built)) if walk.modules else None
        if new or notes:
            walk.in_place.update(shared.in_place(copier.device, self._paths) if shared else ())
            new, edits = rebuild(walk, new, notes)
            self._undo.apply(edits)
        if shared:
            shared.note_taken_to(copier.device)
        return new

    def _sweep_apart(self, groups: dict[Home, list[Module]], *, is_first: bool) -> None:
        """The plain attributes of modules whose weights did not end on the target."""
        for (device, is_cast), modules in groups.items():
            dtype = self._copier.dtype if is_cast else None
            if device is None and dtype is None:
                continue
            target = self._copier.target
            if device not in (None, target.torch_device):
                target = Device.of_no_vendor(device)
            copier = self._transaction.copier(target, dtype, cast_only=device is None)
            copier.never_cast |= self._copier.never_cast
            others = set(map(id, self._walk.modules)) - set(map(id, modules))
            walk = self._collect(modules, copier, others)
            self._paths.include(walk)
            self._sweep(walk, copier, {}, only_old=is_first)

    def _convert_arrays(self, walk: Walk) -> dict[int, Tensor]:
        from placement._move.transfer.arrays import as_tensor, convertible

        converted = {}
        for array in convertible(walk, self._scope.arrays):
            self._copier.current = array
            tensor = converted[id(array)] = as_tensor(array)
            if id(array) in self._copier.never_cast:
                self._copier.never_cast.add(id(tensor))
        self._copier.current = None
        self._copier.keep_alive(converted.values())
        return converted

    def _put_in_replacements(self, results: list[Any]) -> list[Any]:
        replaced = self._converter.replaced
        first = self._undo.tensors[next(iter(replaced))].tensor
        warn_once(
            "replaced",
            f"{self._paths.of(first)} is in a live autograd graph or has weak references, so "
            "torch had to replace it with a new parameter. Optimizers passed in this call were "
            "relinked; any other is now stale. Drop the last loss and outputs before moving, or "
            "pass the optimizer too: to_device((model, optimizer)).",
        )
        for optimizer in self._walk.optimizers:
            lists = [group["params"] for group in optimizer.param_groups]
            self._undo.save_holders([optimizer.state, *lists])
            relink(optimizer, replaced)
        new, edits = rebuild(self._collect(results, self._copier), replaced)
        self._undo.apply(edits)
        return [new.get(id(result), result) for result in results]


def _stale_notes(walk: Walk, copier: Copier) -> list[tuple[Any, str, Any]]:
    """What another library's object says of its device is outdated, as we passed over its `.to`.

    Each note comes with its holder, its name, and the value that it should have.
    """
    notes = []
    for holder, name, old in walk.notes:
        new: object = copier.device
        if isinstance(old, torch.dtype):
            is_cast = old.is_floating_point and id(holder) not in copier.never_cast
            new = copier.dtype if is_cast else None
        if new is None or new == old:
            continue
        if walk.skip_keys and isinstance(new, DeviceClass):
            skipped = (t for key, t in Walk(holder).data().items() if key not in walk.links)
            if any(tensor.device != new for tensor in skipped):
                new = None  # it is on no one device now
        notes.append((holder, name, new))
    return notes
