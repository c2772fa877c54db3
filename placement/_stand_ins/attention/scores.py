"""Attention of one block of queries. Tensors here are (batch, heads, tokens, width)."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

ROWS = 256  # of a block, so that a mask or the scores take memory in proportion to the length
_SHARES_HEADS = torch.__version__ >= "2.5"

_Record = TypeVar("_Record")


class Rules(NamedTuple):
    """The options of one attention call.

    A query's diagonal key has the same position as the query, counted from the end if
    `from_the_end` and otherwise from the start. `left` and `right` are the window around that key.
    """

    scale: float | None = None
    dropout: float = 0.0
    left: int | None = None  # how many keys before the diagonal are seen; None for all
    right: int | None = None
    from_the_end: bool = True
    softcap: float = 0.0
    slopes: Tensor | None = None  # ALiBi's, as (batch or 1, heads)
    wants_sums: bool = False
    wants_weights: bool = False


class Attended(NamedTuple):
    """The output of attention, with its log-sum-exp and weights if they were asked for."""

    output: Tensor
    sums: Tensor | None = None  # the log-sum-exp of each query's scores
    weights: Tensor | None = None  # divided by the row's largest; negative where dropped


def with_fields(record: _Record, **changes: Any) -> _Record:
    """Copy a named tuple with changes, as `_replace` does, which torch 2.8 cannot compile."""
    old: Any = record
    return type(record)(*[changes.get(name, getattr(old, name)) for name in type(old)._fields])


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context that turns autocast off, since the real packages' kernels ignore it."""
    kind = tensor.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def mask_for(distances: Tensor, rules: Rules, dtype: torch.dtype) -> Tensor:
    """Return the additive window and ALiBi mask, given each key's distance before the diagonal."""
    if rules.slopes is None:
        mask = torch.zeros_like(distances, dtype=dtype)
    else:
        mask = -rules.slopes.detach().float()[..., None, None] * distances.abs()
    if rules.left is not None:
        mask = mask.masked_fill(distances > rules.left, -inf)
    if rules.right is not None:
        mask = mask.masked_fill(distances < -rules.right, -inf)
    return mask


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Any, rules: Rules, is_causal: bool) -> Tensor:
    """Call `scaled_dot_product_attention`, with support for grouped-query attention."""
    options: dict[str, Any] = {"dropout_p": rules.dropout, "scale": rules.scale}
    attend, shape = functional.scaled_dot_product_attention, (*q.shape[:-1], v.size(-1))
    if q.size(1) != k.size(1) and mask is None:
        if not is_causal:  # the heads that share keys are then just more queries
            rows = q.unflatten(1, (k.size(1), q.size(1) // k.size(1))).flatten(2, 3)
            return attend(rows, k, v, **options).reshape(shape)
        if _SHARES_HEADS:
            return attend(q, k, v, is_causal=True, enable_gqa=True, **options)
    return attend(
        q, _repeat_kv_heads(k, q), _repeat_kv_heads(v, q), mask, is_causal=is_causal, **options
    )


def _repeat_kv_heads(shared: Tensor, q: Tensor) -> Tensor:
    """Repeat the heads of a key or value tensor to match the number of query heads."""
    groups = q.size(1) // shared.size(1)
    return shared if groups == 1 else shared.repeat_interleave(groups, 1)


def attend_block(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rules: Rules) -> Attended:
    """Attend one block of queries, under a mask that leaves each query at least one key."""
    weights = None
    if rules.wants_weights:
        output, weights = _attend_with_weights(q, k, v, mask, rules)
    elif not rules.softcap:  # ALiBi's mask is float32, since half precision would blur distances
        dtype = torch.promote_types(q.dtype, mask.dtype)
        output = fused(q.to(dtype), k.to(dtype), v.to(dtype), mask.to(dtype), rules, False)
    elif needs_gradients(q, k, v):
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": rules.dropout > 0}
        output = checkpoint(_attend_unfused, q, k, v, mask, rules, **options)
    else:
        output = _attend_unfused(q, k, v, mask, rules)
    sums = _scores(q.detach(), k.detach(), mask, rules).logsumexp(-1) if rules.wants_sums else None
    return Attended(output.to(q.dtype), sums, weights)


def needs_gradients(*tensors: Tensor) -> bool:
    """Return True if grad mode is on and any of the tensors requires grad."""
    return torch.is_grad_enabled() and any([each.requires_grad for each in tensors])  # noqa: C419


def _scores(q: Tensor, k: Tensor, mask: Tensor, rules: Rules) -> Tensor:
    """Return the scaled, soft-capped and masked attention scores, in at least float32."""
    scale = q.size(-1) ** -0.5 if rules.scale is None else rules.scale
    scores = _at_least_float32(q) @ _at_least_float32(_repeat_kv_heads(k, q)).mT * scale
    return (torch.tanh(scores / rules.softcap) * rules.softcap if rules.softcap else scores) + mask


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _attend_unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rules: Rules) -> Tensor:
    """Compute attention with an explicit softmax, which soft-capping needs."""
    weights = functional.dropout(_scores(q, k, mask, rules).softmax(-1), rules.dropout)
    return weights @ _at_least_float32(_repeat_kv_heads(v, q))


def _attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rules: Rules
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and its weights in the form of `return_attn_probs`."""
    weights = _scores(q, k, mask, rules).softmax(-1)
    kept = functional.dropout(torch.ones_like(weights), rules.dropout)
    shown = weights.detach() / weights.detach().amax(-1, keepdim=True)
    output = (weights * kept) @ _at_least_float32(_repeat_kv_heads(v, q))
    return output, torch.where(kept > 0, shown, -shown).to(q.dtype)


def attend_nothing(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Attended:
    """Return zeros, with zero gradients, for queries that see no key."""
    output = (q.float() @ k[:, :1, :0].float().mT @ v[:, :1, :0].float()).to(q.dtype)
    sums = q.new_full(q.shape[:-1], inf, dtype=torch.float32) if rules.wants_sums else None
    weights = q.new_zeros(*q.shape[:-1], k.size(2)) if rules.wants_weights else None
    return Attended(output, sums, weights)


def joined(parts: Sequence[Attended]) -> Attended:
    """Concatenate the results of several blocks of queries along the token dimension."""
    if len(parts) == 1:
        return parts[0]
    outputs, sums, weights = ([each[n] for each in parts] for n in range(3))
    # In the layout of the packages' results, which saves a copy.
    output = torch.cat([each.transpose(1, 2) for each in outputs], 1).transpose(1, 2)  # type: ignore[union-attr]
    return Attended(output, _cat(sums), _cat(weights))


def _cat(parts: list[Any]) -> Tensor | None:
    """Concatenate along the token dimension, or return None if the parts are None."""
    return None if parts[0] is None else torch.cat(parts, 2)
