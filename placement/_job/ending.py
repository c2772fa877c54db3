"""The last word of a job, in its first process, however the program there ends."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from placement._job.job import Job


class Ending:
    def __init__(self, job: Job, conclude: Callable[[], bool]) -> None:
        """`conclude` runs after the program's threads and exit handlers.

        If it returns false, a program that has succeeded exits with 1.
        """
        self._job, self._conclude, self._exit = job, conclude, os._exit
        self._status: object = 0
        self._is_over = False
        atexit.register(self._at_exit)
        os._exit = self._exit_at_once

    def after(self, run: Callable[[], int]) -> int:
        """`run` gives a status, or minus the signal by which Python would end itself."""
        try:
            self._status = status = run()
        except BaseException as error:
            self._status = error.code if isinstance(error, SystemExit) else 1
            raise
        return as_python_would(status)

    def outlive_any_exec(self) -> None:
        """The program's replacement then runs as a child, since it could give no verdict."""
        for name in ("execv", "execve"):
            setattr(os, name, partial(self._exec_in_a_child, getattr(os, name)))

    def cancel(self) -> None:
        self._is_over = True
        self._job.remove_folder()

    def _is_ours(self) -> bool:
        return os.getpid() == self._job.first_process and not self._is_over

    def _must_fail(self) -> bool:
        if not self._is_ours():
            return False
        status = self._status
        has_succeeded = status is None or (isinstance(status, int) and status % 256 == 0)
        try:
            return not self._conclude() and has_succeeded
        finally:
            self.cancel()

    def _at_exit(self) -> None:
        if self._must_fail():
            _once_python_has_ended("_exit", 1)

    def _exit_at_once(self, status: int) -> NoReturn:
        self._status = status
        try:
            status = 1 if self._must_fail() else status
        finally:
            self._exit(status)

    def _exec_in_a_child(self, execute: Callable[..., Any], path: Any, *arguments: Any) -> Any:
        can_run = isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))
        if not (self._is_ours() and can_run) or (child := os.fork()) == 0:
            return execute(path, *arguments)
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the child too
            signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return self._exit_at_once(status if status >= 0 else 128 - status)


def as_python_would(status: int) -> int:
    """The status to exit with. For minus a signal, the process ends by that signal instead."""
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)  # a shell's background job ignores it
        _once_python_has_ended("raise", -status)
    return status if status >= 0 else 128 - status


def say(text: str) -> None:
    """The program may have replaced or closed Python's own streams."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        print(text, file=stderr)


def _once_python_has_ended(function: str, argument: int) -> None:
    """Calls a function of C's, among its exit handlers. By then Python has closed its files."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc[function], ctypes.c_void_p(argument), None)
