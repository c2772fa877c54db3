"""A job: the process that the command started, and all its Python descendants.

They share a setting, through the environment, and a folder. A child that ignores PYTHONPATH
(`python -I`, `-E` or `-S`) is not part of the job. This module imports no torch.
"""

from __future__ import annotations

import atexit
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import wraps
from typing import Any, NoReturn

from placement._core.imports import after_import

_VARIABLE = "_PLACEMENT_JOB"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


@dataclass(frozen=True)
class Job:
    options: dict[str, Any]
    folder: str
    directory: str  # where it was started
    first_process: int

    @staticmethod
    def begin(options: dict[str, Any]) -> Job:
        job = Job(options, tempfile.mkdtemp(prefix="placement-"), os.getcwd(), os.getpid())
        os.environ[_VARIABLE] = json.dumps(asdict(job))
        os.environ["PYTHONPATH"] = _search_path(os.environ)
        return job

    @staticmethod
    def current() -> Job | None:
        return Job(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _search_path(environment: Mapping[Any, Any]) -> str:
    paths = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
    others = [] if paths == [""] else [path for path in paths if path != _STARTUP]
    return os.pathsep.join([_STARTUP, *others])


def carry_into_children() -> None:
    """Programs set PYTHONPATH, clear their environment, or give a child one of its own."""
    popen, inherited = subprocess.Popen.__init__, os.environ[_VARIABLE]

    def carried(environment: Mapping[Any, Any]) -> dict[str, str]:
        job = os.environ.get(_VARIABLE, inherited)
        return {_VARIABLE: job, "PYTHONPATH": _search_path(environment)}

    def restore_for_children() -> None:
        for name, value in carried(os.environ).items():
            os.putenv(name, value)  # which leaves `os.environ` as the program has made it

    @wraps(popen)
    def popen_in_the_job(process: Any, *arguments: Any, **options: Any) -> None:
        restore_for_children()
        if (given := options.get("env")) is not None:
            options["env"] = {**given, **carried(given)}
        popen(process, *arguments, **options)

    def follow_multiprocessing(util: Any) -> None:
        spawn = util.spawnv_passfds

        def spawn_in_the_job(*arguments: Any) -> Any:
            restore_for_children()
            return spawn(*arguments)

        util.spawnv_passfds = spawn_in_the_job

    subprocess.Popen.__init__ = popen_in_the_job  # type: ignore[method-assign, assignment]
    after_import("multiprocessing.util", follow_multiprocessing)


class Ending:
    """Has the last word in the job's first process, after its threads and its exit handlers."""

    def __init__(self, job: Job, conclude: Callable[[], bool]) -> None:
        """If `conclude` returns false, a program that has succeeded exits with 1."""
        self._status: object = 0
        self._job, self._conclude, self._exit = job, conclude, os._exit
        atexit.register(self._at_exit)
        os._exit = self._exit_at_once

    def after(self, run: Callable[[], int]) -> int:
        try:
            self._status = status = run()
        except BaseException as error:
            self._status = error.code if isinstance(error, SystemExit) else 1
            raise
        return status

    def cancel(self) -> None:
        atexit.unregister(self._at_exit)
        os._exit = self._exit
        self._job.remove_folder()

    def _must_fail(self) -> bool:
        if os.getpid() != self._job.first_process:
            return False
        try:
            return not self._conclude() and not self._status
        finally:
            self.cancel()

    def _at_exit(self) -> None:
        if self._must_fail():
            # Python's status is settled by now. C's exit handlers run once it has closed its files.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    def _exit_at_once(self, status: int) -> NoReturn:
        self._status = status
        try:
            status = 1 if self._must_fail() else status
        finally:
            self._exit(status)
