"""Chooses the files to rewrite. This module imports no torch."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from placement._core.origin import Owner, origin_of

__tracebackhide__ = True


class _Rewriting:
    """What a redirected process remembers before it has torch, and the rewrite ever needs."""

    is_on = False
    marks_steps = False
    packages: tuple[str, ...] = ()  # installed, but named with --package; in lower case
    this_thread = threading.local()


rewriting = _Rewriting()


def is_own(file: str) -> bool:
    """Return True for a file of the user's, or of a package that they have named."""
    owner, _, module = origin_of(file)
    named = tuple(f"{name}." for name in rewriting.packages)
    return owner is Owner.USER or (
        owner is Owner.LIBRARY and f"{module.lower()}.".startswith(named)
    )


def is_to_be_rewritten(file: str) -> bool:
    """A vendor's package must see the truth even where it is not installed the usual way."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    is_loading_a_vendor = getattr(spec, "_initializing", False) or vars(rewriting.this_thread).get(
        "finding"
    )
    return rewriting.is_on and not is_loading_a_vendor and is_own(file)


@contextmanager
def finding_the_vendor() -> Iterator[None]:
    rewriting.this_thread.finding = True
    try:
        yield
    finally:
        rewriting.this_thread.finding = False
