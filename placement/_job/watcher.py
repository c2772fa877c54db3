"""A process that outlives a job's first one, and concludes the job if that could not.

A signal may have killed it, or it may have become a program that is not Python. A handler of
SIGTERM would not do: the program could see it, and it would not run while a call in C hangs.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

_SECONDS_BETWEEN_LOOKS = 0.02
_LOWEST_FILE, _HIGHEST_FILE = 60, 4096  # a shell script names those below the first


def start_watching(is_over: Callable[[], bool], conclude: Callable[[], object]) -> None:
    """Call it early, while this process is small. Windows has no fork, and no SIGTERM either."""
    if sys.platform == "win32":
        return
    import posix  # a debugger wraps `os.fork`, and would attach to the watcher

    first_process, packets = os.getpid(), _pipe_of_one_packet()
    reader, writer = map(_out_of_the_way, packets or os.pipe())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of any fork beside threads
        if (between := posix.fork()) == 0:
            try:
                os.setsid()  # out of reach of the signals that end the job
                if posix.fork() == 0:  # and no child of the program's, which may wait for them all
                    _watch(first_process, reader, is_over, conclude)
            finally:
                posix._exit(0)
    with suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(between, 0)
    os.close(reader)
    end = _WritingEnd(writer)
    os.register_at_fork(before=end.hold_off, after_in_parent=end.resume, after_in_child=end.let_go)
    if packets and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        # So that the report comes before the process ends. This handler, in C, writes a traceback
        # piece by piece and then lets the signal kill. The pipe holds one piece, so it waits.
        faulthandler.register(signal.SIGTERM, writer, all_threads=False, chain=True)


def _pipe_of_one_packet() -> tuple[int, int] | None:
    import fcntl

    with suppress(AttributeError, OSError):  # only Linux has them
        reader, writer = os.pipe2(os.O_DIRECT)
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1)
        return reader, writer
    return None


def _out_of_the_way(file: int) -> int:
    import fcntl

    moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _LOWEST_FILE)
    os.close(file)
    return moved


class _WritingEnd:
    """A forked child must let go of it, since a SIGTERM for that child ends no job."""

    def __init__(self, writer: int) -> None:
        self._writer: int | None = writer
        self._this_thread = threading.local()

    def hold_off(self) -> None:
        """Block SIGTERM, which could otherwise reach the child before it has let go."""
        self._this_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def resume(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._this_thread.mask)

    def let_go(self) -> None:
        if self._writer is not None:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._writer, inheritable=False)
            os.close(nowhere)
            self._writer = None
        self.resume()


def _watch(
    process: int, reader: int, is_over: Callable[[], bool], conclude: Callable[[], object]
) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler may send them to every process
    # Whoever reads the program's output waits for all that hold it. Only stderr is needed here.
    os.dup2(reader, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.closerange(3, _HIGHEST_FILE)
    is_being_terminated = os.read(0, 1)  # nothing comes if it has ended, or called `exec`
    if not (is_being_terminated or is_over()):
        _wait_for_the_end_of(process, is_over)
    conclude()


def _wait_for_the_end_of(process: int, is_over: Callable[[], bool]) -> None:
    import psutil

    with suppress(psutil.Error):
        # Not its `wait`: the parent may reap it only once it has read all of stderr.
        watched = psutil.Process(process)
        while not is_over() and watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
