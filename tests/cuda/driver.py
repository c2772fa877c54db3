"""What the stand-in runtime saw, and a way to give each case a process of its own."""

import ctypes
import functools
import os
import traceback

import pytest

from tests.cuda import stand_ins


@functools.cache
def _runtime():
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_has_context.restype = ctypes.c_bool
    library.stand_in_current_context.restype = ctypes.c_void_p
    return library


def cards_with_a_context():
    return [card for card in range(8) if _runtime().stand_in_has_context(card)]


def current_context():
    return _runtime().stand_in_current_context()


def set_current_context(handle):
    _runtime().cuCtxSetCurrent(ctypes.c_void_p(handle))


def calls(name):
    return _runtime().stand_in_calls(name.encode())


class _Launch(ctypes.Structure):
    _fields_ = [
        ("sizes", ctypes.c_uint64 * 7),
        ("stream", ctypes.c_uint64),
        ("card", ctypes.c_uint64),
        ("arguments", ctypes.c_uint64 * 4),
        ("name", ctypes.c_char * 64),
        ("constant", ctypes.c_float * 5),
    ]


def last_launch():
    return _Launch.in_dll(_runtime(), "stand_in_launch")


def stay_busy():
    _runtime().stand_in_stay_busy()


def calls_during(work, *names):
    before = sum(map(calls, names))
    work()
    return sum(map(calls, names)) - before


def show(cards, *, runtime_sees=None, **options):
    os.environ.update(stand_ins.machine(cards, **options))
    os.environ["STAND_IN_RUNTIME_COUNT"] = str(len(cards) if runtime_sees is None else runtime_sees)


def failure_in_a_child(work):
    """The traceback, or nothing if `work` succeeds."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            os.write(writer, traceback.format_exc().encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        report = pipe.read()
    status = os.waitpid(child, 0)[1]
    return report or (f"The process ended with status {status}." if status else "")


def alone(test):
    """CUDA starts only once in a process, so the test runs in a forked one."""

    @functools.wraps(test)
    def forked(*args, **kwargs):
        if failure := failure_in_a_child(lambda: test(*args, **kwargs)):
            pytest.fail(failure, pytrace=False)

    return forked
