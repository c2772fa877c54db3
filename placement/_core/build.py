"""Finds the C++ compiler, and keeps what has been compiled on disk, for every process."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from placement._errors import PlacementError


@contextmanager
def in_the_cache() -> Iterator[Path]:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "placement"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise PlacementError(
            f"Code could not be compiled into {folder}, or loaded from there: {error}. If that "
            "folder is at fault, set XDG_CACHE_HOME to one that you can write to."
        ) from error


def cached(name: str, inputs: object, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes. It is called only if no process has had the same `inputs`."""
    from filelock import FileLock

    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:24]
    with in_the_cache() as folder:
        file = folder / f"{digest}-{name}"
        if file.exists():
            return file
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                # Renamed when whole, since readers don't take the lock.
                unfinished = file.with_suffix(".partial")
                build(unfinished)
                unfinished.replace(file)
    return file


def compiler(needed_by: str) -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise PlacementError(
        f"{needed_by} needs a C++20 compiler, and found none (tried {tried}). "
        "Install g++ or clang++, or name one in CXX."
    )
