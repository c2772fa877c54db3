"""Makes the choice for "auto", and sticks to it."""

from __future__ import annotations

from typing import Any

from placement._errors import first_cause
from placement._select.freest import Candidate, near_ties
from placement.vendors.base import Vendor


class Auto:
    def __init__(self) -> None:
        self._index: int | None = None
        self._promised = 0
        self._claim: Any = None

    def choose(self, vendor: Vendor, count: int, min_free: int, rank_index: int | None) -> int:
        kind = vendor.device_type
        if rank_index is not None and rank_index != self._index:
            self._index, self._promised = rank_index, 0
        if self._index is None:
            candidates = [_candidate(vendor, i, count == 1 and min_free > 0) for i in range(count)]
            self._index = self._first_unclaimed(vendor, near_ties(candidates, min_free, kind))
        elif min_free > self._promised:  # otherwise the job's own tensors would count against it
            near_ties([_candidate(vendor, self._index, True)], min_free, kind)
        self._promised = max(self._promised, min_free)
        return self._index

    def release(self) -> None:
        if self._claim:
            self._claim.release()

    def _first_unclaimed(self, vendor: Vendor, indices: list[int]) -> int:
        from placement._select.claims import claim

        for index in indices:
            self._claim = claim(vendor._identity(index))
            if self._claim:
                return index
        return indices[0]


def _candidate(vendor: Vendor, index: int, may_start_it: bool) -> Candidate:
    try:
        if fault := vendor._missing_kernels(index):
            return Candidate(index, None, fault=fault.cause)
        memory = vendor._memory(index) if may_start_it else vendor._glance_at_memory(index)
        integrated = bool(vendor._is_integrated(index))
    except Exception as error:  # one sick card must not cost the job the others
        return Candidate(index, None, fault=first_cause(error))
    return Candidate(index, memory[0] if memory else None, integrated)
