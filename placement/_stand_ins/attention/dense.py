"""Attention over sequences of one length. Tensors here are (batch, heads, tokens, width)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from placement._stand_ins.attention.scores import (
    ROWS,
    Attended,
    Rules,
    attend_block,
    attend_nothing,
    fused,
    joined,
    mask_for,
    with_fields,
)


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules, bias: Tensor | None = None) -> Attended:
    """Return attention over sequences of one length, with `bias` added to the scores."""
    queries, keys = q.size(2), k.size(2)
    shift = keys - queries if rules.from_the_end else 0  # from a query to its diagonal key
    if rules.left is not None and rules.left >= queries - 1 + shift:
        rules = with_fields(rules, left=None)
    if rules.right is not None and shift + rules.right >= keys - 1:
        rules = with_fields(rules, right=None)
    # Only the queries between these see a key.
    first = 0 if rules.right is None else max(0, -shift - rules.right)
    last = queries if rules.left is None else min(queries, keys - shift + rules.left)
    if not keys or first >= last:
        return attend_nothing(q, k, v, rules)
    if _needs_no_mask(rules, shift, bias):
        seeing = q[:, :, first:] if first else q
        parts = [Attended(fused(seeing, k, v, bias, rules, is_causal=rules.right is not None))]
    else:
        parts = _attend_in_blocks(q, k, v, rules, bias, range(first, last), shift)
    before = [attend_nothing(q[:, :, :first], k, v, rules)] if first else []
    after = [attend_nothing(q[:, :, last:], k, v, rules)] if last < queries else []
    return joined([*before, *parts, *after])


def _needs_no_mask(rules: Rules, shift: int, bias: Tensor | None) -> bool:
    """Return True if torch's attention needs no extra mask. Its causal mask starts top left."""
    if rules.softcap or rules.slopes is not None or rules.wants_sums or rules.wants_weights:
        return False
    is_torchs_triangle = rules.right is not None and shift + rules.right <= 0 and bias is None
    return rules.left is None and (rules.right is None or is_torchs_triangle)


def _attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, bias: Tensor | None, rows: range, shift: int
) -> list[Attended]:
    """Attend each block of query rows to only the keys that the block can see."""
    keys, blocks = k.size(2), []
    for start in range(rows.start, rows.stop, ROWS):
        stop = min(start + ROWS, rows.stop)
        low = 0 if rules.left is None else max(0, start + shift - rules.left)
        high = keys if rules.right is None else min(keys, stop + shift + rules.right)
        blocks.append((start, stop, low, high, start + shift - low))
    # A mask depends only on distances. So each is a view of one band, which autograd keeps once.
    farthest = max([distance for _, _, _, _, distance in blocks])
    width = max([farthest - distance + high - low for _, _, low, high, distance in blocks])
    height = torch.arange(min(ROWS, len(rows)), device=q.device)[:, None]
    band = mask_for(height + farthest - torch.arange(width, device=q.device), rules, q.dtype)
    parts = []
    for start, stop, low, high, distance in blocks:
        mask = band[..., : stop - start, :].narrow(-1, farthest - distance, high - low)
        if bias is not None:
            mask = mask + bias[..., start:stop, low:high]
        part = attend_block(q[:, :, start:stop], k[:, :, low:high], v[:, :, low:high], mask, rules)
        if part.weights is not None:
            part = with_fields(part, weights=functional.pad(part.weights, (low, keys - high)))
        parts.append(part)
    return parts
