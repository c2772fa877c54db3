"""The front door of a move. It takes a short path where that will do, or else the five phases."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._move import plain
from placement._move.goal import Goal
from placement._move.options import NO_OPTIONS, Options
from placement._move.rollback.failure import blame, name_culprit, release_frames
from placement._move.touched import TouchedTensors
from placement._move.transfer.copier import Copier
from placement._move.transfer.packing import MIN_TENSORS
from placement._walk.type_info import TYPES

if TYPE_CHECKING:
    from placement._device import Device


def move(
    root: Any, target: Device, options: Options = NO_OPTIONS, touched: TouchedTensors | None = None
) -> Any:
    if is_dynamo_compiling():
        from placement._move.compiled import move_in_graph

        return move_in_graph(move, root, target, options)
    dtype, non_blocking, skip_keys, keep_dtype, arrays = options
    is_plain = type(root) in plain.CONTAINERS or TYPES[type(root)].is_simple_record
    if is_plain and not (skip_keys or keep_dtype or arrays):
        strays: dict[int, Tensor] = {}
        seen: dict[int, Any] = {}
        try:
            if not plain.collect(root, target, dtype, strays, seen):
                return root
        except (plain.NotPlain, RecursionError):
            pass
        else:
            device, queues, last = target.torch_device, target.async_is_safe, None
            is_few = len(strays) < MIN_TENSORS and not (dtype or touched) and target.has_float64
            if queues and not non_blocking:
                # One blocking upload, at the end, waits for all that was queued before it.
                last = strays[next(reversed(strays))]
                is_few = is_few and last.is_cpu and not last.is_sparse and last.numel() > 0
            if not is_few:
                copies = _copies(strays, root, target, options)
                if touched:
                    touched.add(strays.values(), copies.values())
                return plain.rebuild(root, seen, copies)
            try:  # for a handful of tensors, even making a Copier would show in the time
                for key, tensor in strays.items():
                    strays[key] = tensor.to(device, None, queues and tensor is not last)
            except BaseException as error:
                strays.clear()
                blame(error, tensor)
                _report(error, root, target)
                raise
            return plain.rebuild(root, seen, strays)
    return _in_phases("torch._dynamo" in sys.modules)(root, target, options, touched)


@cache
def _in_phases(has_compiler: bool) -> Callable[..., Any]:
    """After a graph break, the compiler would try to trace each function that a move calls."""
    from placement._move.pipeline import move_in_phases  # late, to keep `import` quick

    return torch.compiler.disable(move_in_phases) if has_compiler else move_in_phases


def _copies(
    strays: dict[int, Tensor], root: object, target: Device, options: Options
) -> dict[int, Tensor]:
    copier = Copier(target, options.non_blocking)
    try:
        goal = Goal(target.torch_device, options.dtype, target.has_float64)
        copies = copier.copy_all(strays, goal, ())
        copier.wait()
    except BaseException as error:
        copier.release()
        _report(error, root, target)
        raise
    return copies


def _report(error: BaseException, root: object, target: Device) -> None:
    """Say where the error arose, and free the copies that its traceback would keep alive."""
    from placement._walk.paths import Paths
    from placement._walk.walk import walk

    release_frames(error)
    name_culprit(error, Paths(walk(root)), target)
