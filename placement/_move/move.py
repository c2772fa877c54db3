"""Runs a move's three steps, and leaves everything as it was if one of them fails."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._errors import PACKAGE_FOLDER, add_to_message, warn_once
from placement._info import Target
from placement._move import modules, plain, self_movers
from placement._move.collect import Walk
from placement._move.copier import Copier, check_dtype
from placement._move.packing import MIN_TENSORS
from placement._move.paths import Paths
from placement._move.rebuild import rebuild
from placement._move.shapes import SHAPES
from placement._move.undo import Undo


def as_key_set(skip_keys: Any) -> frozenset[Any]:
    if isinstance(skip_keys, (str, bytes)):
        return frozenset([skip_keys])
    try:
        return frozenset(() if skip_keys is None else skip_keys)
    except TypeError:
        raise TypeError(
            f"skip_keys= takes a name or a collection of keys, not {skip_keys!r}."
        ) from None


def move(
    root: Any,
    target: Target,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    skip_keys: str | Iterable[Any] = (),
    arrays: bool = False,
) -> Any:
    if dtype is not None:
        check_dtype(dtype, target)
    if is_dynamo_compiling():
        from placement._move.compiled import move_in_graph

        return move_in_graph(root, target, dtype, non_blocking, skip_keys, arrays, move)
    is_plain = type(root) in plain.CONTAINERS or SHAPES[type(root)].is_simple_record
    if is_plain and skip_keys == () and not arrays:
        strays: dict[int, Tensor] = {}
        seen: dict[int, Any] = {}
        try:
            if not plain.collect(root, target.device, dtype, strays, seen):
                return root
        except (plain.NotPlain, RecursionError):
            pass
        else:
            if len(strays) >= MIN_TENSORS or dtype or not target.has_float64:
                return plain.rebuild(root, seen, _copies(strays, root, target, dtype, non_blocking))
            # For a handful of tensors, even making a Copier would show in the time.
            device, late = target.device, target.async_is_safe if non_blocking else False
            try:
                for key, tensor in strays.items():
                    strays[key] = tensor.to(device, None, late)
            except BaseException as error:
                _fail(error, strays, Walk(root), tensor, target)
                raise
            return plain.rebuild(root, seen, strays)
    return Move(root, Copier(target, dtype, non_blocking), as_key_set(skip_keys), arrays).run()


def _copies(
    strays: dict[int, Tensor],
    root: object,
    target: Target,
    dtype: torch.dtype | None,
    non_blocking: bool,
) -> dict[int, Tensor]:
    copier = Copier(target, dtype, non_blocking)
    try:
        copier.copy_all(strays)
    except BaseException as error:
        _fail(error, copier.copies, Walk(root), copier.current, target)
        raise
    return copier.copies


class Move:
    """The general way. `built` and `leave` are as in `Walk`."""

    def __init__(
        self,
        root: object,
        copier: Copier,
        skip_keys: frozenset[Any],
        arrays: bool = False,
        *,
        built: bool = False,
        leave: Collection[int] = (),
    ) -> None:
        self._copier, self._skip_keys, self._arrays = copier, skip_keys, arrays
        self._built, self._leave = built, leave
        self._undo: Undo | None = None
        self._walk = self._collect(root)

    def _collect(self, root: object) -> Walk:
        moves = self._copier.device is not None
        return Walk(
            root,
            self._skip_keys,
            built=self._built,
            leave=self._leave,
            enters=self_movers.is_running if moves else lambda _: True,
            trace_mover=self._copier.target.trace_mover,
        )

    def run(self) -> Any:
        try:
            return self._run()
        except BaseException as error:
            while self._undo:
                with suppress(KeyboardInterrupt):  # a second Ctrl-C must not leave it half-way
                    self._undo.restore()
                    modules.renew_rnn_weights(self._undo)
                    self._undo = None
            copier = self._copier
            _fail(error, copier.copies, self._walk, copier.current, copier.target)
            raise

    def _run(self) -> Any:
        walk, copier = self._walk, self._copier
        copier.never_cast = walk.counters
        strays = {
            key: tensor
            for key, tensor in walk.tensors.items()
            if copier.changes(tensor) and not (walk.counters.get(key) and tensor.is_cpu)
        }
        if walk.bystanders:
            _warn_of_bystanders(walk, copier)
        if not (walk.in_place or walk.trainable or walk.trace_moves):
            return self._copy_and_rebuild(strays)[0]

        loose = walk.trainable | {k: t for k, t in walk.tensors.items() if k in walk.optimized}
        loose = {key: tensor for key, tensor in loose.items() if key not in walk.registered}
        owned = [*(entry[0] for entry in walk.registered.values()), *loose.values()]
        owned_strays = [tensor for tensor in owned if copier.changes(tensor)]
        modules.refuse_unmovable(walk, owned_strays)
        # These keep their identity, so whatever else holds them need not change.
        for key in [key for key in strays if key in loose or _is_parameter_of_module(key, walk)]:
            del strays[key]

        result, edits = self._copy_and_rebuild(strays)
        undo = self._undo = Undo()
        undo.apply(edits)
        if owned_strays or modules.has_own_methods(walk):
            replaced = modules.move_modules(
                walk, list(loose.values()), copier, undo, any_strays=bool(owned_strays)
            )
            if replaced:
                result = self._put_in_replacements(result, replaced, undo)
            modules.renew_rnn_weights(undo)
        for trace_move in walk.trace_moves:
            trace_move()
        return result

    def _copy_and_rebuild(self, strays: dict[int, Tensor]) -> tuple[Any, list[Any]]:
        walk, copier = self._walk, self._copier
        new: dict[int, Any] = copier.copies  # one table, so that a failure frees it all at once
        converted = self._convert_arrays() if walk.arrays else {}
        copier.copy_all(strays | {id(t): t for t in converted.values() if copier.changes(t)})
        for key, tensor in converted.items():
            new[key] = new.get(id(tensor), tensor)
        for original in walk.self_movers:
            copier.current = original
            new[id(original)] = self._moved_by_itself(original)
            if new[id(original)] is original:
                del new[id(original)]
        copier.current = None
        notes = _stale_notes(walk, copier) if walk.notes else []
        return rebuild(walk, new, notes) if new or notes else (walk.root, [])

    def _convert_arrays(self) -> dict[int, Tensor]:
        walk = self._walk
        alone = walk.arrays[0] is walk.root
        if not (alone or self._arrays):
            return {}
        from placement._move.arrays import as_tensor, holds_numbers

        converted = {}
        for array in walk.arrays:
            if alone or holds_numbers(array):
                self._copier.current = array
                converted[id(array)] = as_tensor(array)
        self._copier.keep_alive(converted.values())
        return converted

    def _moved_by_itself(self, original: object) -> object:
        copier = self._copier
        moved = self_movers.moved_copy(original, copier)
        if copier.dtype is None:
            return moved
        caster = Copier(copier.target, copier.dtype, False, cast_only=True)
        return Move(moved, caster, self._skip_keys).run()

    def _put_in_replacements(self, result: object, replaced: dict[int, Tensor], undo: Undo) -> Any:
        first = undo.parameters[next(iter(replaced))].parameter
        warn_once(
            "replaced",
            f"{Paths(self._walk).of(first)} is in a live autograd graph or has weak references, so "
            "torch had to replace it with a new parameter. Optimizers passed in this call were "
            "relinked; any other is now stale. Drop the last loss and outputs before moving, or "
            "pass the optimizer too: to_device((model, optimizer)).",
        )
        for optimizer in self._walk.optimizers:
            modules.relink(optimizer, replaced, undo)
        result, edits = rebuild(self._collect(result), replaced)
        undo.apply(edits)
        return result


def _is_parameter_of_module(key: int, walk: Walk) -> bool:
    if key not in walk.registered:
        return False
    _, module, name = walk.registered[key]
    return name in module._parameters


def _stale_notes(walk: Walk, copier: Copier) -> list[tuple[Any, str, Any]]:
    notes = []
    for holder, name, old in walk.notes:
        new: object = copier.device
        if isinstance(old, torch.dtype):
            new = copier.dtype if old.is_floating_point else None
        if new is not None and new != old:
            notes.append((holder, name, new))
    return notes


def _warn_of_bystanders(walk: Walk, copier: Copier) -> None:
    for bystander in walk.bystanders:
        if any(map(copier.changes, Walk(bystander).every_tensor().values())):
            path, kind = Paths(walk).of(bystander), type(bystander).__name__
            warn_once(
                (path, kind),
                f"{path} (a {kind}) stays where it is, because the object that holds it may merely "
                "refer to it. Pass it to to_device itself, or name it in skip_keys=.",
            )
            return


def _fail(
    error: BaseException, copies: dict[int, Tensor], walk: Walk, culprit: object, target: Target
) -> None:
    """Say where the error arose, and free the copies that its traceback would keep alive."""
    copies.clear()
    libraries = (PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)
    traceback = error.__traceback__
    while traceback:
        if traceback.tb_frame.f_code.co_filename.startswith(libraries):
            with suppress(RuntimeError):  # a frame that is still running
                traceback.tb_frame.clear()
        traceback = traceback.tb_next
    if isinstance(error, Exception) and culprit is not None:
        add_to_message(error, f"(while moving {Paths(walk).of(culprit)} to {target.device})")
