"""Runs a program in this process, as `python` would, and explains the errors that end it."""

from __future__ import annotations

import builtins
import os
import runpy
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any


def run_program(program: list[str], compile_: Callable[..., Any] = compile) -> int:
    """`program` is what would follow `python`: a script, `-m` and a module, `-c` and code, or `-`,
    and then the arguments.

    Gives its status, or minus the signal by which `python` would end.
    """
    # Not runpy's public calls, which take `__main__` away again before threads and `atexit` end.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        if program[0] == "-m":
            _set_up(program[1:], os.getcwd())
            runpy._run_module_as_main(program[1])  # type: ignore[attr-defined]
        else:
            exec(compile_(*_source_of(program, main), "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = _from_the_program_on(error.__traceback__)
        _hide_our_frames(error)
        _explain(error)  # the program may have put in a hook of its own
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _source_of(program: list[str], main: ModuleType) -> tuple[str | bytes, str]:
    if program[0] == "-c":
        _set_up(["-c", *program[2:]], "")
        return program[1], "<string>"
    if program[0] in ("-", ""):
        _set_up(program, "")
        main.__file__ = "<stdin>"
        return sys.stdin.buffer.read(), main.__file__
    _set_up(program, os.path.dirname(os.path.realpath(program[0])))
    file = os.path.join(os.getcwd(), program[0])
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    return Path(file).read_bytes(), file


def _set_up(arguments: list[str], first_on_the_path: str) -> None:
    sys.argv = arguments
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = first_on_the_path


def explain_errors(also: Callable[[BaseException], None]) -> None:
    """In any process of a job."""
    show = sys.excepthook

    def explain_and_show(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        error.__traceback__ = traceback
        _hide_our_frames(error)
        _explain(error)
        also(error)
        show(kind, error, error.__traceback__)

    sys.excepthook = explain_and_show


def _explain(error: BaseException) -> None:
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        from placement._diagnose.explain import add_explanation

        add_explanation(error)


def _hide_our_frames(error: BaseException) -> None:
    """Those that stand for a call into torch's C++, which would have left no frame."""
    chain = [error]
    for each in chain:
        entry, kept = each.__traceback__, []
        while entry:
            variables = entry.tb_frame.f_globals
            if not (variables.get("__name__") or "").startswith("placement._redirect"):
                kept.append(entry)
            while (
                kept
                and kept[-1] is not entry
                and "<frozen importlib" in kept[-1].tb_frame.f_code.co_filename
            ):
                kept.pop()  # as Python does for an error in compiling a module
            entry = entry.tb_next
        each.__traceback__ = None
        for entry in reversed(kept):
            entry.tb_next, each.__traceback__ = each.__traceback__, entry
        earlier = (each.__cause__, each.__context__)
        chain += [one for one in earlier if one and not any(one is seen for seen in chain)]


def _from_the_program_on(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        entry = entry.tb_next
    return entry
