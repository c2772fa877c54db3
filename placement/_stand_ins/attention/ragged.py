"""Attention over sequences whose lengths are in tensors.

Usually the host reads the lengths, and each sequence is attended alone. Where it may not, as in a
CUDA graph or in compiled code, all are padded to the longest that there can be.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from placement._stand_ins.attention import dense
from placement._stand_ins.attention.scores import (
    ROWS,
    Attended,
    Rules,
    attend_block,
    attend_nothing,
    joined,
    mask_for,
    needs_gradients,
    with_fields,
)
from placement._stand_ins.graphs.capturing import capturing


class Spans(NamedTuple):
    """The start and length of each sequence among the packed tokens."""

    starts: Tensor
    lengths: Tensor
    longest: int  # an upper bound on the lengths

    @staticmethod
    def between(bounds: Tensor, longest: int) -> Spans:
        """Return the spans for cumulative sequence lengths, such as `cu_seqlens`."""
        return Spans(bounds[:-1], bounds[1:] - bounds[:-1], longest)


class Keys(NamedTuple):
    """Keys and values as (pages, tokens, heads, width). With no table, all share the one page."""

    k: Tensor
    v: Tensor
    spans: Spans
    table: Tensor | None = None  # (sequences, pages): each sequence's pages, in order


def may_read_lengths(q: Tensor) -> bool:
    """Return True if the host may read device values now: not while compiling or capturing."""
    if torch.compiler.is_compiling():
        return False
    return not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def attend(q: Tensor, queries: Spans, keys: Keys, rules: Rules) -> Attended:
    """Return attention for packed queries of (tokens, heads, width), as (1, heads, tokens, width).

    During a graph capture that needs no gradients, return zeros that each replay overwrites.
    """
    if rules.wants_weights or may_read_lengths(q):
        return _attend_one_by_one(q, queries, keys, rules)
    recorder = None if torch.compiler.is_compiling() else capturing.recorder
    if recorder is None or needs_gradients(q, keys.k, keys.v):
        return _attend_padded(q, queries, keys, rules)
    k, v = keys.k[:1].transpose(1, 2), keys.v[:1].transpose(1, 2)
    blank = attend_nothing(_heads_first(q), k, v, rules)
    recorder.defer(_attend_one_by_one, (q, queries, keys, rules), blank)
    return blank


def _heads_first(tokens: Tensor) -> Tensor:
    """View (tokens, heads, width) as (1, heads, tokens, width)."""
    return tokens.transpose(0, 1)[None]


def _attend_one_by_one(q: Tensor, queries: Spans, keys: Keys, rules: Rules) -> Attended:
    """Read the lengths on the host, and attend each packed sequence separately."""
    pieces = _split(_heads_first(q), queries)
    if keys.table is None:
        ks, vs = (_split(each.transpose(1, 2), keys.spans)[1::2] for each in keys[:2])
    else:
        ks, vs = _from_pages(keys, keys.table)
    no_k, no_v = (each[:1, :0].transpose(1, 2) for each in keys[:2])
    parts = []
    for position, piece in enumerate(pieces):
        number, is_a_sequence = divmod(position, 2)
        if is_a_sequence:
            part = dense.attend(piece, ks[number], vs[number], _rules_for_sequence(rules, number))
        elif piece.size(2):
            part = attend_nothing(piece, no_k, no_v, rules)
        else:
            continue
        if part.weights is not None:
            missing = keys.spans.longest - part.weights.size(-1)
            part = with_fields(part, weights=functional.pad(part.weights, (0, missing)))
        parts.append(part)
    return joined(parts or [attend_nothing(pieces[0], no_k, no_v, rules)])


def _rules_for_sequence(rules: Rules, number: int) -> Rules:
    """Return the rules with only the ALiBi slopes of sequence `number`."""
    is_shared = rules.slopes is None or len(rules.slopes) == 1
    return rules if is_shared else with_fields(rules, slopes=rules.slopes[number, None])  # type: ignore[index]


def _split(tokens: Tensor, spans: Spans) -> list[Tensor]:
    """Split packed tokens into alternating gaps and sequences, with a gap first and last.

    Raise RuntimeError if the spans overlap, are out of order or do not fit.
    """
    sizes, end = [], 0
    for start, length in zip(spans.starts.tolist(), spans.lengths.tolist(), strict=True):
        sizes += [start - end, length]
        end = start + length
    sizes.append(tokens.size(2) - end)
    if min(sizes) < 0:
        raise RuntimeError(
            f"Sequences that start at {spans.starts.tolist()}, with the lengths "
            f"{spans.lengths.tolist()}, do not lie in order within {tokens.size(2)} tokens."
        )
    return list(tokens.split(sizes, 2))  # a slice's gradient would have the full size


def _from_pages(keys: Keys, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Gather each sequence's keys and values from a paged cache. Raise if one lacks a page."""
    size, ks, vs = keys.k.size(1), list[Tensor](), list[Tensor]()
    facts = table.tolist(), keys.spans.starts.tolist(), keys.spans.lengths.tolist()
    for pages, start, length in zip(*facts, strict=True):
        used = pages[: max(1, -(-(start + length) // size))]
        if used[0] >= 0 > min(used):  # a row with no page at all only pads the batch
            raise RuntimeError(f"A sequence of {length} tokens has only the pages {pages}.")
        for store, found in ((keys.k, ks), (keys.v, vs)):
            tokens = store[used[0]] if len(used) == 1 else torch.cat([store[n] for n in used])
            found.append(_heads_first(tokens.narrow(0, start, length)))
    return ks, vs


def _attend_padded(q: Tensor, queries: Spans, keys: Keys, rules: Rules) -> Attended:
    """Attend with every sequence padded to the longest, so that the host reads no lengths."""
    q_places, is_a_query = _padded_positions(queries, q.device)
    k_places, is_a_key = _padded_positions(keys.spans, q.device)
    size = keys.k.size(1)
    pages = 0 if keys.table is None else keys.table.gather(1, k_places // size).long() * is_a_key
    # Unused parts of a cache may hold NaN, which no mask would hide.
    k, v = (_gather_padded(each, (pages, k_places % size), is_a_key) for each in keys[:2])
    padded = _gather_padded(q, (q_places,), is_a_query)
    shifts = (keys.spans.lengths - queries.lengths).to(q.device) * rules.from_the_end
    columns, parts = torch.arange(k.size(2), device=q.device), []
    for start in range(0, padded.size(2), ROWS):
        block = padded[:, :, start : start + ROWS]
        rows = torch.arange(start, start + block.size(2), device=q.device)[:, None]
        mask = mask_for(rows + shifts[:, None, None, None] - columns, rules, q.dtype)
        mask = mask.masked_fill(~is_a_key[:, None, None], -inf)
        is_blind = mask.isneginf().all(-1, keepdim=True)
        output, sums, _ = attend_block(block, k, v, mask.masked_fill(is_blind, 0), rules)
        sums = None if sums is None else sums.masked_fill(is_blind[..., 0], inf)
        parts.append(Attended(output.masked_fill(is_blind, 0), sums))
    output, sums, _ = joined(parts)
    places = torch.where(is_a_query, q_places, len(q)).flatten()  # padding goes to a spare row
    sums = None if sums is None else _unpadded(sums, places, len(q), inf)
    return Attended(_unpadded(output, places, len(q), 0), sums)


def _padded_positions(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return, as (sequences, longest), each token's position and whether it is not padding.

    Assert on the device that no sequence is longer than `spans.longest`.
    """
    steps = torch.arange(max(int(spans.longest), 1), device=device)
    torch._assert_async((spans.lengths <= len(steps)).all(), "A sequence is over its max_seqlen")
    is_real = steps < spans.lengths.to(device)[:, None]
    return (spans.starts.to(device)[:, None] + steps) * is_real, is_real


def _gather_padded(store: Tensor, index: tuple[Tensor | int, ...], is_real: Tensor) -> Tensor:
    """Gather tokens into (sequences, heads, longest, width), with zeros for the padding."""
    return store[index].masked_fill(~is_real[..., None, None], 0).transpose(1, 2)


def _unpadded(padded: Tensor, places: Tensor, count: int, blank: float) -> Tensor:
    """Scatter padded rows back into `count` packed tokens, with `blank` in the unused ones."""
    rows = padded.transpose(1, 2).flatten(0, 1)
    tokens = rows.new_full((count + 1, *rows.shape[1:]), blank).index_copy(0, places, rows)
    return _heads_first(tokens[:count])
