"""Warns where `dtype=` rounds a tensor that plain `.to` would not have cast."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Module

from placement._core.torch_facts import is_on_meta, is_out_of_memory
from placement._errors import warn_once
from placement._move.plan import Plan
from placement._move.rules.tensors import Mover
from placement._walk.graph import Graph
from placement._walk.leaf import Role

_PATHS_NAMED = 3


def warn_if_rounded(plan: Plan) -> None:
    graph, dtype = plan.graph, plan.request.goal.dtype
    if dtype is None:
        return
    attributes = [
        leaf.tensor
        for leaf, _, goal in plan.moved_by(Mover.COPY)
        if leaf.role is Role.ATTRIBUTE or leaf.tensor in plan.request.warn_if_rounded
        if goal.casts(leaf.tensor)
    ]
    rounded = [t for t in attributes if not _is_derived(t, graph) and _changes(t, dtype)]
    if not rounded:
        return
    named = [plan.paths.of(tensor) for tensor in rounded[:_PATHS_NAMED]]
    more = f" and {len(rounded) - len(named)} more" if len(rounded) > len(named) else ""
    warn_once(
        ("rounded", named[0], type(graph.owner_of(rounded[0])).__qualname__),
        f"dtype={dtype} changes the values of {', '.join(named)}{more}. Plain .to would leave "
        "such an attribute as it is. Name it in keep_dtype= to move it without the cast, or "
        "register it as a buffer if the cast is meant.",
    )


def _is_derived(tensor: Tensor, graph: Graph) -> bool:
    """weight_norm, spectral_norm and pruning compute such an attribute anew at each call."""
    holder, _, name = graph.links_to(tensor)[0]
    return isinstance(holder, Module) and any(
        f"{name}_{suffix}" in holder._parameters for suffix in ("orig", "v")
    )


def _changes(tensor: Tensor, dtype: torch.dtype) -> bool:
    if is_on_meta(tensor):
        return False
    try:
        old = tensor.detach().cpu()  # the device may have no room for this
        old = old.coalesce().values() if old.is_sparse else old
        return not ((old.to(dtype).to(old.dtype) == old) | old.isnan()).all().item()
    except RuntimeError as error:  # a layout or dtype that torch cannot compare
        if is_out_of_memory(error):
            raise
        return dtype.itemsize <= tensor.dtype.itemsize
