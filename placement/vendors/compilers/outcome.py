"""How a launch on the host ends, as `outcome.h` reports it, and the error for each fault."""

from __future__ import annotations

import ctypes
from enum import IntEnum

from placement._errors import PlacementError


class Outcome(IntEnum):
    FINISHED = 0
    PAUSED = 1
    NO_MEMORY = 2
    SPLIT_BARRIER = 3


class Position(ctypes.Structure):
    """The block to go on from, or the place of a fault."""

    _fields_ = [
        ("block", ctypes.c_uint * 3),
        ("thread", ctypes.c_uint * 3),
        ("line", ctypes.c_uint),
        ("file", ctypes.c_char_p),
        ("condition", ctypes.c_char_p),
    ]


def error_for(fault: Outcome, kernel: str, position: Position) -> Exception:
    if fault is Outcome.NO_MEMORY:
        return MemoryError(f"There is no memory for the stacks of {kernel}'s threads.")
    return PlacementError(
        f"In {kernel}, only some of a block's threads reached the __syncthreads() on line "
        f"{position.line}, while others wait at another. Move it out of the branch."
    )
