"""flash-attention's functions for whole and packed sequences.

Each spells out its parameters, since libraries read the signature to learn what they may pass.
`deterministic` changes no value, and torch's own setting decides it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from placement._stand_ins.attention import compiled, dense, ragged
from placement._stand_ins.attention.scores import Attended, with_fields, without_autocast
from placement._stand_ins.flash_attn import arguments
from placement._stand_ins.provide import provided, raise_unsupported


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Return attention over (batch, tokens, heads, width), with masks aligned bottom right."""
    arguments.check_tensors(q, k, v, 4, 4)
    arguments.require(len(q) == len(k), "q and k must have the same batch size")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    rules = arguments.rules_for((len(q), q.size(2)), *options, return_attn_probs)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with without_autocast(q):
        output, sums, weights = dense.attend(q, k, v, rules)
    output = output.transpose(1, 2).contiguous()
    if not return_attn_probs:
        return output
    return output, sums, q.new_empty(0) if weights is None else weights


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Return attention over sequences that are packed into (tokens, heads, width)."""
    arguments.check_tensors(q, k, v, 3, 3 if block_table is None else 4)
    arguments.check_indices(
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, block_table=block_table
    )
    fits = cu_seqlens_q.dim() == 1 and cu_seqlens_q.shape == cu_seqlens_k.shape
    arguments.require(fits, "cu_seqlens_q and cu_seqlens_k must have the shape (batch + 1)")
    queries = _spans(cu_seqlens_q, max_seqlen_q, "max_seqlen_q")
    spans = _spans(cu_seqlens_k, max_seqlen_k, "max_seqlen_k")
    if block_table is None:
        keys = ragged.Keys(k[None], v[None], spans)
    else:
        arguments.check_pages(k)
        keys = ragged.Keys(
            k, v, with_fields(spans, starts=torch.zeros_like(spans.starts)), block_table
        )
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    rules = arguments.rules_for((len(cu_seqlens_q) - 1, q.size(1)), *options, return_attn_probs)
    with without_autocast(q):
        attended = compiled.attend(q, queries, keys, rules)
    output = attended.output[0].transpose(0, 1).contiguous()
    return (output, *_lse_and_weights(attended, queries)) if return_attn_probs else output


def _spans(bounds: Tensor, longest: int, name: str) -> ragged.Spans:
    """Convert `cu_seqlens` to spans. Under the simulator, raise if one is over `longest`."""
    spans = ragged.Spans.between(bounds, longest)
    if provided.is_strict and len(bounds) > 1 and ragged.may_read_lengths(bounds):
        is_enough = spans.lengths.max() <= longest
        arguments.require(is_enough, f"{name} is too small, so CUDA's result would be wrong")
    return spans


def _lse_and_weights(attended: Attended, queries: ragged.Spans) -> tuple[Tensor, Tensor]:
    """Return log-sum-exp as (heads, tokens), and the weights as (batch, heads, queries, keys)."""
    output, sums, weights = attended
    assert sums is not None
    if weights is None:
        return sums[0], output.new_empty(0)
    steps = torch.arange(int(queries.longest), device=output.device)
    rows = (queries.starts[:, None] + steps).clamp(max=output.size(2) - 1)
    is_real = (steps < queries.lengths[:, None])[:, None, :, None]
    return sums[0], weights[0][:, rows].transpose(0, 1) * is_real


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Call `flash_attn_func` on the parts of (batch, tokens, 3, heads, width)."""
    q, k, v = qkv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Call `flash_attn_func` with keys and values of (batch, tokens, 2, heads, width)."""
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Call `flash_attn_varlen_func` on the parts of (tokens, 3, heads, width)."""
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    given: Any = *lengths, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *given)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Call `flash_attn_varlen_func` with keys and values of (tokens, 2, heads, width)."""
    k, v = kv.unbind(1)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    given: Any = *lengths, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *given)


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Return attention's output, log-sum-exp and weights, and a dummy RNG state."""
    window = window_size_left, window_size_right
    options = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes
    output, sums, weights = flash_attn_func(q, k, v, *options, return_attn_probs=True)
    state = q.new_zeros(2, dtype=torch.int64)
    return output, sums, weights if return_softmax else q.new_empty(0), state


def _flash_attn_backward(*_: object, **__: object) -> NoReturn:
    """Raise NotImplementedError. Without this name, diffusers gives up the whole package."""
    raise_unsupported(
        "flash_attn's _flash_attn_backward", "Use flash_attn_func, which has gradients."
    )


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
