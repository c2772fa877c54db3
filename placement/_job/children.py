"""Keeps a child in its job, though a program clears its environment or gives the child another."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from placement._job.job import job_variables, startup_variables

_ENV = 10  # its position among Popen's arguments
_inherited: dict[str, str] = {}


def carry_into_children() -> None:
    """Carry the jobs that this process is in now."""
    _inherited.update(job_variables())
    _patch_the_ways_to_start_one()


def _carried(environment: Mapping[Any, Any]) -> dict[str, str]:
    return _inherited | job_variables() | startup_variables(environment)


@cache
def _patch_the_ways_to_start_one() -> None:
    putenv, unsetenv, popen = os.putenv, os.unsetenv, subprocess.Popen.__init__

    # `os.environ` stays as the program has made it. Children inherit the process's own copy.
    def put(name: Any, value: Any) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        putenv(name, _carried({"PYTHONPATH": value})["PYTHONPATH"] if is_path else value)

    def unset(name: Any) -> None:
        kept = _carried({}).get(os.fsdecode(name))
        putenv(name, kept) if kept else unsetenv(name)

    @wraps(popen)
    def start(process: Any, *arguments: Any, **options: Any) -> None:
        if "env" in options:
            options["env"] = _with_the_jobs(options["env"])
        elif len(arguments) > _ENV:
            arguments = (*arguments[:_ENV], _with_the_jobs(arguments[_ENV]), *arguments[_ENV + 1 :])
        popen(process, *arguments, **options)

    vars(os).update(putenv=put, unsetenv=unset)
    for name in vars(os).keys() & {"execve", "posix_spawn", "posix_spawnp"}:
        setattr(os, name, _carrying(original := getattr(os, name)))
        if original in os.supports_fd:
            os.supports_fd.add(getattr(os, name))
    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]


def _with_the_jobs(environment: Mapping[Any, Any] | None) -> dict[str, Any] | None:
    if environment is None:
        return None
    given = {os.fsdecode(name): value for name, value in environment.items()}
    return given | _carried(given)


def _carrying(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def start(path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return function(path, argv, _with_the_jobs(env), **options)

    return start
