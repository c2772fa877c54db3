"""Tells the program's own files from installed ones. This module imports no torch."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from placement._errors import PACKAGE_FOLDER


class _Rewriting:
    is_on = False
    marks_steps = False
    packages: tuple[str, ...] = ()  # installed, but named with --package; in lower case


rewriting = _Rewriting()
_this_thread = threading.local()


def is_own(file: str) -> bool:
    """Where it lies says little: a project may hold its environment, or be an editable install."""
    module = _installed_as(os.path.abspath(file))
    named = tuple(f"{name}." for name in rewriting.packages)
    return module is None or f"{module.lower()}.".startswith(named)


def is_to_be_rewritten(file: str) -> bool:
    """A vendor's package must see the truth even where it is not installed the usual way."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    is_loading_a_vendor = getattr(spec, "_initializing", False) or vars(_this_thread).get("finding")
    return rewriting.is_on and not is_loading_a_vendor and is_own(file)


@contextmanager
def finding_the_vendor() -> Iterator[None]:
    _this_thread.finding = True
    try:
        yield
    finally:
        _this_thread.finding = False


@cache
def _installed_as(file: str) -> str | None:
    """The dotted name of an installed file; empty for Python's, torch's and ours."""
    parts = Path(file).with_suffix("").parts if Path(file).name else ()
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or PACKAGE_FOLDER)
    if file.startswith((PACKAGE_FOLDER, os.path.join(torch, ""))):
        return ""
    for depth in reversed(range(1, len(parts))):
        if parts[depth - 1] in ("site-packages", "dist-packages"):
            return ".".join(parts[depth:])
    if file.startswith(os.path.join(sysconfig.get_path("stdlib"), "")):
        return ""
    for depth in range(1, len(parts)):
        folder = os.path.join(*parts[:depth])
        if file[len(os.path.join(folder, "")) :].replace(os.sep, "/") in _recorded_in(folder):
            return ".".join(parts[depth:])
    return None


@cache
def _recorded_in(folder: str) -> frozenset[str]:
    """What `pip install --target` has put there."""
    if not any(entry and os.path.abspath(entry) == folder for entry in sys.path):
        return frozenset()
    records = (file.read_text(errors="replace") for file in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0] for text in records for line in text.splitlines())
