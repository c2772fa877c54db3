"""Turns NCCL's AVG and PREMUL_SUM into a plain sum for gloo, and notes the scaling for our kernels.

gloo refuses them or, before torch 2.9, may silently sum. A kernel cannot read its reduction from
Python, so it is read here: in the groups' methods, and in the functional collectives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch._C._distributed_c10d import _resolve_process_group

from placement._core.like_nccl import Scaling, tensors_in
from placement._redirect.patches import patch

__tracebackhide__ = True

NO_SCALING = Scaling()
current = ContextVar("scaling", default=NO_SCALING)
# Takes a group and a collective's first tensor, and returns True if our kernels will scale.
IsOurs = Callable[[Any, torch.Tensor], bool]


def patch_groups(is_ours: IsOurs) -> None:
    """Patch the methods of process groups that reduce."""
    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name]:
        patch(dist.ProcessGroup, name, partial(_call_method, is_ours))


@cache
def register_functional_kernels(is_ours: IsOurs) -> torch.library.Library:
    """Register kernels for the functional reductions. They last as long as the result does."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        if space == "_c10d_functional" and "reduce" in name:
            operator = getattr(torch.ops._c10d_functional, name).default
            kernel = partial(_run_functional, is_ours, operator)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@contextmanager
def _scaled(scaling: Scaling) -> Iterator[None]:
    token = current.set(scaling)
    try:
        yield
    finally:
        current.reset(token)


def _for_gloo(asked: Any, tensor: torch.Tensor) -> tuple[Any, Scaling] | None:
    """Return the reduction to give gloo and the scaling to add, or None to keep what was asked."""
    if asked == dist.ReduceOp.PREMUL_SUM:
        return dist.ReduceOp.SUM, Scaling(factor=float(asked.__getstate__()[1]))
    if asked == dist.ReduceOp.AVG:
        return dist.ReduceOp.SUM, Scaling(is_average=True)
    is_an_or = tensor.dtype is torch.bool and asked == dist.ReduceOp.SUM  # gloo would add bytes
    return (dist.ReduceOp.MAX, NO_SCALING) if is_an_or else None


def _call_method(is_ours: IsOurs, call: Any, group: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call a group's method, with a reduction that gloo has if our kernels will do the rest."""
    with ExitStack() as undo:

        def adapt(value: Any) -> Any:
            """Return an argument, which may be a reduction or the options that hold one."""
            asked = getattr(value, "reduceOp", value)
            if not isinstance(asked, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
                return value
            tensors = tensors_in((arguments, options))
            found = _for_gloo(asked, tensors[0]) if tensors else None
            if not (found and is_ours(group, tensors[0])):
                return value
            reduction, scaling = found
            undo.enter_context(_scaled(scaling))
            if asked is value:
                return reduction
            undo.callback(setattr, value, "reduceOp", copy(asked))
            value.reduceOp = reduction
            return value

        named = {name: adapt(value) for name, value in options.items()}
        return call(group, *map(adapt, arguments), **named)


def _run_functional(
    is_ours: IsOurs, operator: Any, keys: Any, /, *arguments: Any, **options: Any
) -> Any:
    """Run a functional collective, with a reduction that gloo has if our kernels do the rest."""
    run = partial(operator.redispatch, keys.remove(DispatchKey.BackendSelect), **options)
    inputs, how, *rest = arguments
    tensor, group = tensors_in(inputs)[0], rest[-1]
    is_an_or = how == "sum" and tensor.dtype is torch.bool
    if not (how == "avg" or is_an_or) or tensor.is_meta:
        return run(*arguments)
    is_named = isinstance(group, str)
    if not is_ours(_resolve_process_group(group) if is_named else group, tensor):
        return run(*arguments)
    with _scaled(Scaling(is_average=not is_an_or)):
        return run(inputs, "max" if is_an_or else "sum", *rest)
