"""The library's errors and warnings, and how a message is added to someone else's error."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Hashable

from placement._core.render import printable


class PlacementError(RuntimeError):
    """Something cannot be placed as asked."""


class DeviceUnavailableError(PlacementError):
    """The device or backend that was asked for is not usable in this process."""


class CompileError(PlacementError):
    """Kernel source did not compile. `log` is what the compiler said of `source`."""

    def __init__(self, log: str, source: str) -> None:
        super().__init__(log, source)
        self.log, self.source = log, source

    def __str__(self) -> str:
        lines = dict(enumerate(self.source.split("\n"), start=1))
        cited = sorted({int(number) for number in re.findall(r"kernel\.cu[:(](\d+)", self.log)})
        quotes = [f"{number:4} | {lines[number].rstrip()}" for number in cited if number in lines]
        report = ["The kernel source did not compile.", *quotes, *self.log.splitlines()]
        return "\n".join(printable(line.expandtabs()) for line in report)


class PlacementWarning(UserWarning):
    """The program goes on, but not quite as it asked."""


class Fault(Exception):
    """Raised by a probe that knows what is wrong, and what mends it. Users never see one."""

    def __init__(self, cause: str, remedy: str, *, saw_hardware: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.saw_hardware = cause, remedy, saw_hardware


PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep

_warned: dict[Hashable, object] = {}


def warn_once(topic: Hashable, message: str) -> None:
    """Warn once a process, whatever the filters say, pointing at the caller's own line."""
    claim = object()
    if _warned.setdefault(topic, claim) is not claim:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PlacementWarning, stacklevel=level)


def add_to_message(error: BaseException, text: str) -> None:
    """Make `text` show with `error`, which keeps its type and identity."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        before = error.args
        error.args = (f"{before[0]}\n{text}",)
        if str(error) == error.args[0]:
            return
        error.args = before  # they are data, as a KeyError's key is
    if sys.version_info >= (3, 11):
        error.add_note(text)
    else:
        # Python 3.10 prints no notes, but it does print a cause.
        note = PlacementError(text)
        note.__cause__, note.__context__ = error.__cause__, error.__context__
        error.__cause__ = note
        vars(error).setdefault("__notes__", []).append(text)


def first_cause(error: BaseException) -> str:
    """Describe the error at the start of a chain: wrappers such as torch's hide the real one."""
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if earlier is None or any(earlier is each for each in chain):
            break
        chain.append(earlier)
    # An error raised while another was being handled may be the real one, so it is kept.
    told = [each for each in reversed(chain) if each.__cause__ is None] or [chain[-1]]
    return ", and then ".join(f"{type(each).__name__}: {each}".strip() for each in told)
