"""Tells whether an installed package imports torch. This module imports no torch.

Metadata would not do, since many packages leave torch for their user to install. The answer is
for a whole package, since its files hand "cuda" to one another.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from placement._redirect.rewrite.cache import remembered

_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+|import[ \t]+(?:[\w. \t]+,[ \t]*)*)torch\b"
    rb"|import(?:_module|__)\(['\"]torch['\".]",
    re.MULTILINE,
)
_NEVER_IMPORTED = ("tests", "test", "__pycache__")


@cache
def imports_torch(package: str) -> bool:
    """Return True if the file imports torch, or any in the folder does."""
    # An installer makes the folder anew, so that shows every upgrade.
    stamp = [_stamp(package), _stamp(os.path.join(package, "__init__.py"))]
    return remembered(f"imports torch: {package}", ascii(stamp).encode(), lambda: _search(package))


def _stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_ctime_ns, found.st_mtime_ns
    return None


def _search(package: str) -> bool:
    for file in _sources(package):
        with suppress(OSError), open(file, "rb") as stream:
            source = stream.read().removeprefix(b"\xef\xbb\xbf")
            if b"torch" in source and _IMPORT.search(source):
                return True
    return False


def _sources(package: str) -> Iterator[str]:
    yield package
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name not in _NEVER_IMPORTED]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
