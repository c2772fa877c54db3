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


def _scaling_of(value: Any) -> Scaling | None:
    """Return what a value adds to a plain sum, if it is such a `ReduceOp`, or else None."""
    if not isinstance(value, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
        return None
    if value == dist.ReduceOp.PREMUL_SUM:
        return Scaling(factor=float(value.__getstate__()[1]))  # type: ignore[index]
    return Scaling(is_average=True) if value == dist.ReduceOp.AVG else None


def _call_method(is_ours: IsOurs, call: Any, group: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call a group's method, with a plain sum for a scaled one if our kernels will scale."""
    with ExitStack() as undo:

        def with_a_plain_sum(value: Any) -> Any:
            """Return an argument, which may be a reduction or the options that hold one."""
            scaling = _scaling_of(asked := getattr(value, "reduceOp", value))
            if not (scaling and is_ours(group, tensors_in((arguments, options))[0])):
                return value
            undo.enter_context(_scaled(scaling))
            if asked is value:
                return dist.ReduceOp.SUM
            undo.callback(setattr, value, "reduceOp", copy(asked))
            value.reduceOp = dist.ReduceOp.SUM
            return value

        named = {name: with_a_plain_sum(value) for name, value in options.items()}
        return call(group, *map(with_a_plain_sum, arguments), **named)


def _run_functional(
    is_ours: IsOurs, operator: Any, keys: Any, /, *arguments: Any, **options: Any
) -> Any:
    """Run a functional collective, with "sum" in place of "avg" if our kernels will scale."""
    run = partial(operator.redispatch, keys.remove(DispatchKey.BackendSelect), **options)
    inputs, how, *rest = arguments
    tensor, group = tensors_in(inputs)[0], rest[-1]
    if how != "avg" or tensor.is_meta:
        return run(*arguments)
    is_named = isinstance(group, str)
    if not is_ours(_resolve_process_group(group) if is_named else group, tensor):
        return run(*arguments)
    with _scaled(Scaling(is_average=True)):
        return run(inputs, "sum", *rest)
