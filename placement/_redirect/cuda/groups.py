"""Process groups: the vendor's backend stands for NCCL."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from placement._redirect.target import SPAWNED, target

__tracebackhide__ = True


def _by_name(function: Callable[..., Any], arguments: Any, options: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*arguments, **options).arguments)


def _names_nccl(backend: Any) -> bool:
    return isinstance(backend, str) and "nccl" in backend.lower()


def init_process_group(function: Any, /, *arguments: Any, **options: Any) -> None:
    options = _by_name(function, arguments, options)
    asked = options.get("backend")
    if asked is None or _names_nccl(asked):
        options = target.backend.group_options(options)
    options.pop("device_id", None)  # it only lets NCCL start early
    function(**options)
    if _names_nccl(asked):
        target.group_backends[dist.group.WORLD] = asked.lower()  # type: ignore[union-attr]


def new_group(function: Any, /, *arguments: Any, **options: Any) -> Any:
    options = _by_name(function, arguments, options)
    asked = options.get("backend") or target.group_backends.get(dist.group.WORLD or dist)
    if _names_nccl(options.get("backend")):
        options |= {"backend": target.backend.distributed_backend, "pg_options": None}
    options.pop("device_id", None)
    group = function(**options)
    if _names_nccl(asked) and isinstance(group, dist.ProcessGroup):
        target.group_backends[group] = str(asked).lower()
    return group


def get_backend(function: Any, group: Any = None) -> Any:
    actual = function(group)
    return target.group_backends.get(group or dist.group.WORLD, actual)


def is_nccl_available(function: Any) -> bool:
    return True


def is_backend_available(function: Any, backend: str) -> bool:
    return _names_nccl(backend) or bool(function(backend))


def barrier(
    function: Any, group: Any = None, async_op: bool = False, device_ids: Any = None, **options: Any
) -> Any:
    return function(group, async_op, **options)


def launch(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """`torch.multiprocessing.spawn` is a launcher too, but it sets no variable that says so."""
    outer = os.environ.get(SPAWNED)
    os.environ[SPAWNED] = str(_by_name(function, arguments, options).get("nprocs", 1))
    try:
        return function(*arguments, **options)
    finally:
        os.environ.pop(SPAWNED) if outer is None else os.environ.update({SPAWNED: outer})
