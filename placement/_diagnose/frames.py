"""The user's own frames and variables."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from placement._core.origin import Owner, origin_of


def ipython() -> Any:
    """The running shell, if there is one."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry:
        yield entry
        entry = entry.tb_next


def users_own(frames: list[FrameType]) -> list[FrameType]:
    """Where the whole program is installed, all but torch's and ours."""

    def owned_by(*owners: Owner) -> list[FrameType]:
        theirs = (each for each in frames if origin_of(each.f_code.co_filename).owner in owners)
        return [frame for frame in theirs if not _is_the_shells(frame)]

    return owned_by(Owner.USER) or owned_by(Owner.LIBRARY) or owned_by(Owner.PYTHON) or frames


def _is_the_shells(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("IPython", "ipykernel", "traitlets", "tornado")


def variables(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 a function's frame keeps that dict, and `del` would then free nothing.
    is_kept = type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    is_ours_alone = sys.getrefcount(snapshot) <= 3  # the user may have it too, from `locals()`
    if is_kept and is_ours_alone and frame.f_trace is None:  # a debugger writes the dict back
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def name_in(frame: FrameType, thing: object) -> str | None:
    """A variable that the frame's code mentions, and that is `thing`."""
    code, known = frame.f_code, frame.f_globals | variables(frame)
    mentioned = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
    return next(
        (n for n in mentioned if n in known and known[n] is thing and n.isidentifier()), None
    )


def place_of(frame: FrameType, line: int) -> str:
    file = frame.f_code.co_filename
    name_of_cell = getattr(getattr(ipython(), "compile", None), "format_code_name", None)
    cell = name_of_cell and name_of_cell(file)
    return f"{cell[1]}, line {line}" if cell else f"{file}:{line}"
