"""The front door of a move: checks its options, and takes the short way where that will do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._move import plain
from placement._move.rollback.failure import name_culprit, release_frames
from placement._move.transfer.copier import Copier
from placement._move.transfer.copier import Trail as Trail
from placement._move.transfer.copier import check_dtype as check_dtype
from placement._move.transfer.packing import MIN_TENSORS
from placement._render import quoted
from placement._walk.type_info import TYPES

if TYPE_CHECKING:
    from placement._device import Device


def as_key_set(keys: Any, option: str = "skip_keys") -> frozenset[Any]:
    if isinstance(keys, (str, bytes)):
        return frozenset([keys])
    try:
        return frozenset(() if keys is None else keys)
    except TypeError:
        raise TypeError(
            f"{option}= takes a name or a collection of keys, not {quoted(keys)}."
        ) from None


def move(
    root: Any,
    target: Device,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    skip_keys: str | Iterable[Any] = (),
    arrays: bool = False,
    keep_dtype: str | Iterable[Any] = (),
    trail: Trail | None = None,
) -> Any:
    if dtype is not None:
        check_dtype(dtype, target)
    if is_dynamo_compiling():
        from placement._move.compiled import move_in_graph

        return move_in_graph(move, root, target, dtype, non_blocking, skip_keys, arrays, keep_dtype)
    is_plain = type(root) in plain.CONTAINERS or TYPES[type(root)].is_simple_record
    if is_plain and skip_keys == () and keep_dtype == () and not arrays:
        strays: dict[int, Tensor] = {}
        seen: dict[int, Any] = {}
        try:
            if not plain.collect(root, target, dtype, strays, seen):
                return root
        except (plain.NotPlain, RecursionError):
            pass
        else:
            device, queues, last = target.torch_device, target.async_is_safe, None
            is_few = len(strays) < MIN_TENSORS and not (dtype or trail) and target.has_float64
            if queues and not non_blocking:
                # One blocking upload, at the end, waits for all that was queued before it.
                last = strays[next(reversed(strays))]
                is_few = is_few and last.is_cpu and not last.is_sparse and last.numel() > 0
            if not is_few:
                copies = _copies(strays, root, target, dtype, non_blocking)
                if trail:
                    trail.add(strays.values(), copies.values())
                return plain.rebuild(root, seen, copies)
            try:  # for a handful of tensors, even making a Copier would show in the time
                for key, tensor in strays.items():
                    strays[key] = tensor.to(device, None, queues and tensor is not last)
            except BaseException as error:
                strays.clear()
                _report(error, root, tensor, target)
                raise
            return plain.rebuild(root, seen, strays)
    # Imported late, to keep `import` quick.
    from placement._move.pipeline import Scope, move_one

    scope = Scope(as_key_set(skip_keys), as_key_set(keep_dtype, "keep_dtype"), arrays)
    return move_one(root, target, dtype, non_blocking, scope, trail)


def _copies(
    strays: dict[int, Tensor],
    root: object,
    target: Device,
    dtype: torch.dtype | None,
    non_blocking: bool,
) -> dict[int, Tensor]:
    copier = Copier(target, dtype, non_blocking)
    try:
        copier.copy_all(strays)
        copier.wait()
    except BaseException as error:
        copier.release()
        _report(error, root, copier.current, target)
        raise
    return copier.copies


def _report(error: BaseException, root: object, culprit: object, target: Device) -> None:
    """Say where the error arose, and free the copies that its traceback would keep alive."""
    from placement._walk.paths import Paths
    from placement._walk.walk import Walk

    release_frames(error)
    name_culprit(error, culprit, Paths(Walk(root)), target)
