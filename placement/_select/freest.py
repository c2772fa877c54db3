"""The policy behind "auto": which devices will do, best first."""

from __future__ import annotations

import re
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

from placement._errors import DeviceUnavailableError
from placement._render import format_bytes

_NEAR_TIE = 0.9


class Candidate(NamedTuple):
    number: int
    free: int | None
    integrated: bool = False
    fault: str | None = None


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "10GiB" (powers of 1024) or "512 MB" (of 1000)."""
    example = "Give a number of bytes, or text such as '10GiB' or '512 MB'."
    if isinstance(size, bool) or not isinstance(size, (Real, str)):
        raise TypeError(f"min_free_memory={size!r} is not a size. {example}")
    if isinstance(size, str):
        pattern = r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgt])(i?)b|b)?"
        if match := re.fullmatch(pattern, size.strip().lower()):
            power = " kmgt".index(match[2] or " ")
            return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    elif 0 <= float(size) < float("inf"):
        return int(float(size))
    raise ValueError(f"min_free_memory={size!r} is not a size. {example}")


def near_ties(candidates: Sequence[Candidate], min_free: int, device_type: str) -> list[int]:
    """The freest device that will do, followed by those within a tenth of it."""
    fit = [c for c in candidates if not c.fault and (c.free or 0) >= min_free]
    if not fit:
        wish = f"{format_bytes(min_free)} free" if min_free else "a usable device"
        there = "; ".join(f"{device_type}:{c.number} {_describe(c)}" for c in candidates)
        raise DeviceUnavailableError(
            f"'auto' needs {wish}, but {there}. Free some memory, ask for less, or pass fallback=."
        )
    fit = [c for c in fit if not c.integrated] or fit
    fit.sort(key=lambda c: -(c.free or 0))
    return [c.number for c in fit if (c.free or 0) >= _NEAR_TIE * (fit[0].free or 0)]


def _describe(candidate: Candidate) -> str:
    if candidate.fault:
        return f"is unusable ({candidate.fault})"
    if candidate.free is None:
        return "doesn't report its memory"
    return f"has {format_bytes(candidate.free)} free"
