"""What `prefetch` must know of a move, to keep its memory safe across streams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class TouchedTensors:
    """The tensors that a move may have read, and those that it may have made."""

    def __init__(self, *, is_early: bool = False) -> None:
        """An early move is refused if it would run the user's code, which must wait its turn."""
        self.is_early = is_early
        self.sources: list[Tensor] = []
        self.results: list[Tensor] = []

    def add(self, sources: Iterable[Tensor], results: Iterable[Tensor]) -> None:
        self.sources += sources
        self.results += results


def dense(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield those that have a storage to ask about, or to record a stream on."""
    return (t for t in tensors if t.layout is torch.strided and not t.is_nested)
