"""What a job's processes note in its folder, and `--report`. This module imports no torch."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from placement._core.origin import origin_of
from placement._core.render import Table, as_text, format_bytes
from placement._job.blame import blamed
from placement._job.job import Job


class Notes:
    """This process's. Each is written at once, since the process may be killed."""

    def __init__(self) -> None:
        self.folder: str | None = None  # None unless a report was asked for
        self._written: set[tuple[Any, ...]] = set()

    def change(self, what: str) -> None:
        """Note something that the current line gets in place of what it asked for."""
        if self.folder and not _is_being_compiled():
            frame = blamed(sys._getframe())
            self._write("change", frame.f_code.co_filename, frame.f_lineno or 0, what)

    def package(self, name: str) -> None:
        self._write("package", name)

    def device(self, name: str, peak_bytes: int) -> None:
        self._write("device", name, peak_bytes)

    def _write(self, *note: Any) -> None:
        if self.folder and note not in self._written:
            self._written.add(note)
            file = os.path.join(self.folder, f"notes-{os.getpid()}")
            with suppress(OSError), open(file, "a") as stream:  # a child can outlive its job
                stream.write(json.dumps(note) + "\n")


notes = Notes()


def _is_being_compiled() -> bool:
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def report(job: Job) -> str:
    found = _read(job)
    peaks = dict(sorted(found["device"]))  # the highest of each comes last
    devices = [
        f"{name}, with a peak of {format_bytes(peak)}" if peak else name
        for name, peak in peaks.items()
    ]
    packages = ", ".join(sorted(name for (name,) in found["package"]))
    lines = [
        f"placement: the work ran on {'; '.join(devices) or 'no device'}.",
        f"Redirected packages: {packages or 'none'}.",
    ]
    rows = [[f"{_short(file, job)}:{line}", what] for file, line, what in sorted(found["change"])]
    changes = as_text(Table(("line", "change"), rows)) if rows else "Nothing was changed."
    return "\n".join([*lines, changes])


def _short(file: str, job: Job) -> str:
    """A library's own line is listed where none of the user's has called it, as in its threads."""
    module = origin_of(file).module
    return f"{module.replace('.', '/')}.py" if module else file.removeprefix(job.directory + os.sep)


def _read(job: Job) -> dict[str, set[tuple[Any, ...]]]:
    found: dict[str, set[tuple[Any, ...]]] = defaultdict(set)
    for file in Path(job.folder).glob("notes-*"):
        for line in file.read_text().split("\n")[:-1]:  # the last may be unfinished
            kind, *facts = json.loads(line)
            found[kind].add(tuple(facts))
    return found
