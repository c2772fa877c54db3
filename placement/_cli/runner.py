"""Runs a program in this process, as `python` would, and explains the errors that end it."""

from __future__ import annotations

import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType


def run_program(program: list[str]) -> int:
    """`program` is a script or "-m" and a module, and then its arguments.

    Gives its status, or minus the signal by which `python` would end.
    """
    is_module = program[0] == "-m"
    sys.argv = program[1:] if is_module else program
    target = sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    # Not runpy's public calls, which take `__main__` away again before threads and `atexit` end.
    main = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if is_module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        else:
            main.__file__ = os.path.abspath(target)
            exec(
                compile(Path(target).read_bytes(), main.__file__, "exec", dont_inherit=True),
                vars(main),
            )
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = _from_the_program_on(error.__traceback__)
        _explain(error)  # the program may have put in a hook of its own
        sys.excepthook(type(error), error, error.__traceback__)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def explain_errors(also: Callable[[BaseException], None]) -> None:
    """In any process of a job."""
    show = sys.excepthook

    def explain_and_show(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        _explain(error)
        also(error)
        show(kind, error, traceback)

    sys.excepthook = explain_and_show


def _explain(error: BaseException) -> None:
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        from placement._diagnose.explain import add_explanation

        add_explanation(error)


def _from_the_program_on(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        entry = entry.tb_next
    return entry
