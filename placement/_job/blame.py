"""Finds the line of the program that something is to be blamed on."""

from __future__ import annotations

from types import FrameType

from placement._core.origin import Owner, origin_of
from placement._job import runner

_PROGRAM, _LIBRARY, _NO_FILE, _TORCH_OR_OURS = range(4)


def blamed(innermost: FrameType) -> FrameType:
    """Return the innermost of the program's own frames, or else of the next best kind."""
    best, best_kind = innermost, _TORCH_OR_OURS
    frame: FrameType | None = innermost
    while frame and best_kind != _PROGRAM and frame.f_code is not runner.run_program.__code__:
        if (kind := _kind_of(frame.f_code.co_filename)) < best_kind:
            best, best_kind = frame, kind
        frame = frame.f_back
    return best


def _kind_of(file: str) -> int:
    owner = origin_of(file).owner
    if owner is Owner.USER:
        return _NO_FILE if file.startswith("<") else _PROGRAM
    return _LIBRARY if owner is Owner.LIBRARY else _TORCH_OR_OURS
