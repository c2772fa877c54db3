"""`placement run`: turns the rewrite on in each process of a job. It imports no torch."""

from __future__ import annotations

import atexit
import os
import re
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from placement import _redirect
from placement._diagnose.uncaught import explain_if_torchs
from placement._errors import PACKAGE_FOLDER, PlacementError, add_to_message
from placement._job import restart
from placement._job.children import carry_into_children
from placement._job.ending import Ending, say
from placement._job.handover import hand_over
from placement._job.job import Job
from placement._job.program import Program
from placement._job.runner import run_program
from placement._job.tracebacks import explain_errors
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
_OF_NO_CUDA = re.compile(r"compiled with CUDA|NVIDIA driver|No CUDA GPUs|on a CUDA device|NCCL")
# Files in the job's folder, which any of its processes may leave.
_USED, _CRASHED = "used", "crashed"


def begin(packages: list[str], program: Program) -> Ending:
    """In the command's own process, which becomes the plain program where the device is CUDA's."""
    names = package_names(packages)
    device_type, has_steps = _ask_the_manager()
    if device_type == "cuda":
        hand_over(program)
    job = Job.begin(__name__, {"packages": names, "has_steps": has_steps})
    ending = Ending(job, partial(_conclude, job))
    ending.watch()
    _turn_on(job, program.words)
    return ending


def start(program: Program) -> None:
    if program.executable:
        hand_over(program)
    run_program(program.words, compile_own)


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


def join() -> None:
    """In a child, as it starts."""
    job = Job.current(__name__)
    if job is None:
        return
    restart.restart_unless_python_imports_it(__name__)
    if job.first_process == os.getpid():  # the program has replaced itself with another
        Ending(job, partial(_conclude, job))
    _turn_on(job, sys.argv)


def run_as_a_child() -> None:
    run_program(restart.words_before_the_restart(), compile_own)


def redirect_from_now_on(has_steps: bool) -> None:
    """Redirect this process and its later children, as for a notebook."""
    job = Job.begin(__name__, {"packages": [], "has_steps": has_steps})
    atexit.register(job.remove_folder)
    _redirect.turn_on(**job.options)


def stop_redirecting() -> None:
    _redirect.turn_off()
    Job.leave_out_later_children(__name__)


def _turn_on(job: Job, words: list[str]) -> None:
    carry_into_children()
    _redirect.turn_on(**job.options, on_use=partial(_note, job, _USED), arguments=words[1:])
    explain_errors(explain_if_torchs, _name_the_package, lambda _: _note(job, _CRASHED))
    atexit.register(_note_a_librarys_use, job)


def _note_a_librarys_use(job: Job) -> None:
    if _redirect.is_used_by_a_library():
        _note(job, _USED)


def _note(job: Job, what: str) -> None:
    with suppress(OSError):  # a child can outlive its job
        Path(job.folder, what).touch()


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
    _note_a_librarys_use(job)  # `os._exit` runs no exit handler
    # A program that has crashed may not have got as far as the device.
    if not any(Path(job.folder, what).exists() for what in (_USED, _CRASHED)):
        say(
            "placement: the program's own files never used the device. If an installed package "
            "chooses it for them, name that package with --package."
        )
    return True
