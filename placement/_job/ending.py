"""Prints a job's summary, sets its exit status and removes its folder, however the program ends."""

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

from placement._job.handover import wait_in_place_of
from placement._job.job import Job
from placement._job.runner import uncaught
from placement._job.watcher import start_watching


class Ending:
    """For the job's first process."""

    def __init__(self, job: Job, conclude: Callable[[], bool]) -> None:
        """`conclude` runs once, after the program's threads and exit handlers.

        If it returns false, a program that has succeeded exits with 1.
        """
        self._job, self._conclude, self._exit = job, conclude, os._exit
        self._status: object = 0
        atexit.register(self._at_exit)
        os._exit = self._exit_at_once

    def watch(self) -> None:
        """Have another process conclude the job if this one is killed or replaced."""
        start_watching(self._is_over, self._passes)

    def after(self, run: Callable[[], object]) -> None:
        """Run the program, and note how it ends."""
        try:
            run()
        except BaseException as error:
            self._status = error.code if isinstance(error, SystemExit) else 1
            raise

    def outlive_any_exec(self) -> None:
        """Run the program's replacement as a child, since it could give no verdict."""
        for name in ("execv", "execve"):
            setattr(os, name, partial(self._exec_in_a_child, getattr(os, name)))

    def _is_over(self) -> bool:
        return not os.path.isdir(self._job.folder)

    def _is_ours(self) -> bool:
        return os.getpid() == self._job.first_process and not self._is_over()

    def _passes(self) -> bool:
        try:
            os.mkdir(os.path.join(self._job.folder, "concluding"))
        except OSError:  # the watcher has got there first, or the first process has
            self._job.remove_folder()
            return True
        try:
            return self._conclude()
        finally:
            self._job.remove_folder()

    def _must_fail(self) -> bool:
        status = self._status
        has_succeeded = status is None or (isinstance(status, int) and status % 256 == 0)
        return self._is_ours() and not self._passes() and has_succeeded

    def _at_exit(self) -> None:
        if self._must_fail():
            # Among C's exit handlers, by when Python has closed its files.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        elif KeyboardInterrupt in uncaught:
            # Python dies of SIGINT if the last text that it ran was interrupted, and ours was not.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _exit_at_once(self, status: int) -> NoReturn:
        self._status = status
        try:
            status = 1 if self._must_fail() else status
        finally:
            self._exit(status)

    def _exec_in_a_child(self, execute: Callable[..., Any], path: Any, *arguments: Any) -> Any:
        if not self._is_ours():
            return execute(path, *arguments)
        reader, writer = os.pipe()  # a successful `exec` closes it
        if (child := os.fork()) == 0:
            try:
                execute(path, *arguments)
            except OSError as error:
                os.write(writer, str(error.errno).encode())
            finally:
                self._exit(126)
        os.close(writer)
        with open(reader, "rb") as pipe:
            failure = pipe.read()
        if failure:
            os.waitpid(child, 0)
            raise OSError(int(failure), os.strerror(int(failure)))
        if (status := wait_in_place_of(child)) >= 0:
            self._exit_at_once(status)
        self._passes()
        with suppress(OSError, ValueError):  # SIGKILL has no handler to take away
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        return self._exit(128 - status)


def say(text: str) -> None:
    """Print to stderr, though the program may have replaced or closed Python's own streams."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        print(text, file=stderr)
