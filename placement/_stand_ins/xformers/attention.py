"""Stands in for `xformers.ops.memory_efficient_attention` and the functions beside it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from placement._stand_ins.attention import compiled, dense, ragged
from placement._stand_ins.attention.scores import Rules, with_fields, without_autocast
from placement._stand_ins.provide import provided
from placement._stand_ins.xformers import masks


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | masks.AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return attention over (batch, tokens, [[groups,] heads,] width), with dropout `p`.

    `op`, which chooses a kernel in the real package, is ignored.
    """
    _check_inputs(query, key, value)
    if attn_bias is not None and not isinstance(attn_bias, (Tensor, masks.AttentionBias)):
        raise NotImplementedError(f"attn_bias cannot be a {type(attn_bias).__name__}")
    rules = attn_bias.rules() if isinstance(attn_bias, masks.AttentionBias) else Rules()
    rules = with_fields(rules, scale=None if scale is None else float(scale), dropout=float(p))
    dtype = torch.promote_types(query.dtype, output_dtype or query.dtype)
    q, k, v = (_with_heads(each.to(dtype), query) for each in (query, key, value))
    with without_autocast(q):
        if isinstance(attn_bias, masks._Blocks):
            output = _attend_packed(q, k, v, attn_bias, rules)
        else:
            bias = _bias_in(attn_bias, query, key, dtype)
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            output = dense.attend(q, k, v, rules, bias).output
    output = output.transpose(1, 2).contiguous().view(*query.shape[:-1], value.size(-1))
    return output.to(output_dtype or dtype)


def memory_efficient_attention_forward(*arguments: Any, **options: Any) -> Tensor:
    """Call `memory_efficient_attention` with no gradients."""
    with torch.no_grad():
        return memory_efficient_attention(*arguments, **options)


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Raise if query, key and value have shapes, dtypes or layouts that xformers rejects."""
    fits = query.dim() == key.dim() == value.dim() and query.dim() in (3, 4, 5)
    if not (fits and len(query) == len(key) and key.shape[:-1] == value.shape[:-1]):
        raise ValueError(
            "query, key and value must all be (batch, tokens, [[groups,] heads,] width), but are "
            f"{query.shape}, {key.shape} and {value.shape}"
        )
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError("query, key and value must have the same dtype")
    if provided.is_strict and (query.is_cpu or query.dtype == torch.float64):
        raise NotImplementedError(
            f"memory_efficient_attention has no kernel for {query.dtype} on {query.device}, on "
            "the simulator as on CUDA"
        )
    if provided.is_strict and not all(_is_aligned(x, x.size(-1)) for x in (query, key, value)):
        raise NotImplementedError(
            "memory_efficient_attention needs a last dimension that is dense, and a multiple of 16 "
            "bytes, on the simulator as on CUDA"
        )
    if provided.is_strict and query.shape[2:] != key.shape[2:]:
        raise ValueError(f"key must be expanded to the query's heads, {query.shape[2:-1]}")


def _is_aligned(tensor: Tensor, row: int) -> bool:
    """Return True if the last dimension is dense and `row` elements are a multiple of 16 bytes."""
    is_dense = tensor.stride(-1) == 1 or tensor.size(-1) == 1
    return is_dense and row * tensor.element_size() % 16 == 0


def _with_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Reshape an input to (batch, tokens, heads, width), expanded to the query's heads."""
    if tensor.dim() == 3:
        return tensor.unsqueeze(2)
    return tensor.expand(-1, -1, *query.shape[2:-1], -1).flatten(2, -2)


def _bias_in(mask: Any, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return the bias tensor that `mask` is or holds, as (batch, heads, queries, keys), or None.

    Raise if xformers would reject its shape, dtype or alignment.
    """
    bias = mask._bias if isinstance(mask, masks.LowerTriangularMaskWithTensorBias) else mask
    if not isinstance(bias, Tensor):
        return None
    shape = (len(query), *query.shape[2:-1], query.size(1), key.size(1))
    if not bias.is_floating_point() or bias.dim() != len(shape):
        raise ValueError(f"attn_bias must be of {query.dtype} and {shape}, not {bias.shape}")
    if provided.is_strict and (bias.dtype != query.dtype or bias.shape != shape):
        raise ValueError(f"attn_bias must be of {query.dtype} and {shape}, as on CUDA")
    if provided.is_strict and not _is_aligned(bias, bias.stride(-2)):
        raise NotImplementedError(
            "The rows of attn_bias must be a multiple of 16 bytes apart, on the simulator as on "
            "CUDA. Make a wider tensor, and slice it."
        )
    bias = bias.to(dtype).expand(shape)
    return bias.unsqueeze(1) if len(shape) == 3 else bias.flatten(1, -3)


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, mask: masks._Blocks, rules: Rules) -> Tensor:
    """Attend the packed sequences that a block-diagonal mask describes."""
    if len(q) != 1:
        raise ValueError(f"Expected batch size 1 with a block-diagonal mask, not {len(q)}")
    mask.check_counts(q.size(1), k.size(1))
    keys = ragged.Keys(k, v, mask.k_seqinfo.spans())
    return compiled.attend(q[0], mask.q_seqinfo.spans(), keys, rules).output
