"""`placement run`: turns the rewrite on in each process of a job. It imports no torch."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from placement import _redirect
from placement._errors import PACKAGE_FOLDER, PlacementError, add_to_message
from placement._job import runner
from placement._job.ending import Ending, as_python_would, say
from placement._job.job import Job, carry_into_children
from placement._redirect.packages import package_names
from placement._redirect.rewrite import files
from placement._redirect.rewrite.sources import compile_own
from placement._select.required import required_backend

_ASK_THE_MANAGER = """
import sys
sys.path[0] = sys.argv[1]
from placement import PlacementError
from placement._select.chooser import global_chooser
try:
    backend = global_chooser.default_backend()
    print("\\ntype", backend.device_type, backend.has_steps)
except PlacementError as error:
    print("\\nerror", " ".join(str(error).split()))
"""
_RUN_REWRITTEN = "import sys; sys.modules['placement._redirect.command'].run_as_a_child()"
_OF_NO_CUDA = re.compile(r"compiled with CUDA|NVIDIA driver|No CUDA GPUs|on a CUDA device|NCCL")


def begin(packages: list[str], program: list[str]) -> Ending:
    """In the command's own process, which becomes plain Python where the device is CUDA's."""
    names = package_names(packages)
    device_type, has_steps = _ask_the_manager()
    if device_type == "cuda":
        os.execv(sys.executable, [sys.executable, *_own_flags(), *program])
    job = Job.begin("run", {"packages": names, "has_steps": has_steps})
    _turn_on(job)
    return Ending(job, partial(_conclude, job))


def _own_flags() -> list[str]:
    """Such as the `-u` of `python -u -m placement run`."""
    flags: list[str] = []
    for word in sys.orig_argv[1:]:
        if flags[-1:] not in (["-X"], ["-W"]) and not re.fullmatch(r"-[XW].*|-[^cm-]+", word):
            break
        flags.append(word)
    return flags


def _ask_the_manager() -> tuple[str, bool]:
    """In another process, since the program may set variables before it imports torch."""
    if required_backend() == "cpu":
        return "cpu", False
    home = os.path.dirname(os.path.dirname(PACKAGE_FOLDER))
    command = [sys.executable, "-c", _ASK_THE_MANAGER, home]
    asked = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    answer = re.search(r"^(type|error) (.*)$", asked.stdout, re.MULTILINE)
    if answer and answer[1] == "type":
        device_type, has_steps = answer[2].split()
        return device_type, has_steps == "True"
    last_words = asked.stderr.strip().rpartition("\n")[2] or f"status {asked.returncode}"
    cause = answer[2] if answer else f"The search for a device failed ({last_words})."
    raise PlacementError(f"{cause} Run `placement doctor`.")


def run_redirected(program: list[str]) -> int:
    return runner.run_program(program, compile_own)


def join() -> None:
    """In a child, as it starts."""
    job = Job.current("run")
    if job is None:
        return
    if command := _command_that_rewrites():
        os.execv(sys.executable, command)
    if job.first_process == os.getpid():  # the program has replaced itself with another
        Ending(job, partial(_conclude, job))
    _turn_on(job)


def _command_that_rewrites() -> list[str] | None:
    """Python compiles a script, `-c` and stdin in C, where no hook reaches. So it starts again."""
    first, *arguments = sys.argv
    *flags, last = sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
    if first == "-c":
        attached = re.fullmatch(r"(-[a-zA-Z]*?c)(.+)", last, re.DOTALL)
        flags, code = ([*flags, attached[1]], attached[2]) if attached else (flags, last)
        if code == _RUN_REWRITTEN or code.startswith("from multiprocessing."):
            return None
        return [sys.executable, *flags[1:], _RUN_REWRITTEN, "-c", code, *arguments]
    if first in ("", "-"):
        flags = [*flags, last] if first == "" else flags
        is_a_program = not (os.isatty(0) or sys.flags.interactive)
    else:
        is_a_program = first != "-m" and os.path.isfile(first) and _is_source(first)
    flags = [flag for flag in flags[1:] if flag != "--"]
    return [sys.executable, *flags, "-c", _RUN_REWRITTEN, *sys.argv] if is_a_program else None


def _is_source(file: str) -> bool:
    import zipfile

    return not (file.endswith(".pyc") or zipfile.is_zipfile(file))


def run_as_a_child() -> None:
    program = sys.argv[1:]
    flags = sys.orig_argv[: sys.orig_argv.index(_RUN_REWRITTEN)]
    sys.orig_argv[:] = [*flags, *program[1:]] if program[0] == "-c" else [*flags[:-1], *program]
    if status := as_python_would(run_redirected(program)):
        sys.exit(status)


def _turn_on(job: Job) -> None:
    carry_into_children("run")
    _redirect.turn_on(**job.options, on_use=partial(_note_the_use, job))
    runner.explain_errors(_name_the_package)


def _note_the_use(job: Job) -> None:
    with suppress(OSError):  # a child can outlive its job
        Path(job.folder, "used").touch()


def _name_the_package(error: BaseException) -> None:
    """For an installed package that asks for CUDA by itself."""
    if _OF_NO_CUDA.search(str(error)) and "placement run" not in str(error):
        frames = traceback.walk_tb(error.__traceback__)
        installed = (frame for frame, _ in frames if not files.is_own(frame.f_code.co_filename))
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in installed]
        for name in reversed(packages):
            if name not in ("", "__main__", "torch", "placement", *sys.stdlib_module_names):
                remedy = f"{name} is not redirected. Try `placement run --package {name}`."
                return add_to_message(error, remedy)
    return None


def _conclude(job: Job) -> bool:
    has_crashed = hasattr(sys, "last_value")  # and so may not have got that far
    if not (has_crashed or Path(job.folder, "used").exists() or _redirect.is_used_by_a_library()):
        say(
            "placement: the program's own files never used the device. If an installed package "
            "chooses it for them, name that package with --package."
        )
    return True
