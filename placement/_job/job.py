"""A job: the process that the command started, and all its Python descendants.

They share a setting, through the environment, and a folder. A child that ignores PYTHONPATH
(`python -I`, `-E` or `-S`) is not part of the job. This module imports no torch.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import wraps
from typing import Any

from placement._errors import warn_once

# One for each command, since `placement run` may itself be simulated.
_VARIABLES = {"simulate": "_PLACEMENT_SIMULATE", "run": "_PLACEMENT_RUN"}
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


@dataclass(frozen=True)
class Job:
    options: dict[str, Any]
    folder: str
    directory: str  # where it was started
    first_process: int

    @staticmethod
    def begin(command: str, options: dict[str, Any]) -> Job:
        job = Job(options, tempfile.mkdtemp(prefix="placement-"), os.getcwd(), os.getpid())
        os.environ[_VARIABLES[command]] = json.dumps(asdict(job))
        os.environ["PYTHONPATH"] = _search_path(os.environ)
        return job

    @staticmethod
    def current(command: str) -> Job | None:
        text = os.environ.get(_VARIABLES[command])
        return Job(**json.loads(text)) if text else None

    @staticmethod
    def leave_out_later_children(command: str) -> None:
        os.environ.pop(_VARIABLES[command], None)

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _search_path(environment: Mapping[Any, Any]) -> str:
    paths = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
    others = [] if paths == [""] else [path for path in paths if path != _STARTUP]
    return os.pathsep.join([_STARTUP, *others])


def carry_into_children(command: str) -> None:
    """Programs set PYTHONPATH, clear their environment, or give a child one of its own."""
    variable = _VARIABLES[command]
    inherited = os.environ[variable]
    putenv, unsetenv, system = os.putenv, os.unsetenv, os.system
    execve, popen = os.execve, subprocess.Popen.__init__

    def carried(environment: Mapping[Any, Any]) -> dict[str, str]:
        job = os.environ.get(variable, inherited)
        return {variable: job, "PYTHONPATH": _search_path(environment)}

    # `os.environ` stays as the program has made it. Children inherit the process's own copy.
    def put(name: Any, value: Any) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        putenv(name, _search_path({"PYTHONPATH": value}) if is_path else value)

    def unset(name: Any) -> None:
        kept = carried({}).get(os.fsdecode(name))
        putenv(name, kept) if kept else unsetenv(name)

    def run_in_a_shell(line: Any) -> int:
        _warn_if_it_escapes(line, command)
        return system(line)

    @wraps(popen)
    def start(process: Any, args: Any, *arguments: Any, **options: Any) -> None:
        _warn_if_it_escapes(args, command)
        if (given := options.get("env")) is not None:
            options["env"] = {**given, **carried(given)}
        popen(process, args, *arguments, **options)

    vars(os).update(
        putenv=put,
        unsetenv=unset,
        system=run_in_a_shell,
        execve=lambda path, argv, env: execve(path, argv, {**env, **carried(env)}),
    )
    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]


def _warn_if_it_escapes(line: object, command: str) -> None:
    if re.search(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)", str(line)):
        warn_once(
            "PYTHONPATH",
            "This command replaces PYTHONPATH, so a Python that it starts is outside "
            f"`placement {command}`. Keep the old value: PYTHONPATH=mine:$PYTHONPATH.",
        )
