"""Runs code that was written for CUDA on the device that is there, by rewriting it as it loads.

`rewrite/` changes the code, `hooks/` is what it then calls, and `cuda/` has their answers.
torch is never changed, nor imported before the program imports it.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from placement._core.imports import after_import
from placement._redirect.rewrite import files, loaders, names, sources, tools

__tracebackhide__ = True


def turn_on(
    packages: Iterable[str],
    has_steps: bool,
    on_use: Callable[[], None] = lambda: None,
    arguments: Iterable[str] = (),
) -> None:
    """`on_use` is called when the program first puts something on the device.

    `arguments` are the program's. A script among them is one that it may compile by itself.
    """
    files.rewriting.is_on, files.rewriting.packages = True, tuple(packages)
    files.rewriting.marks_steps = has_steps
    _install()
    tools.hook_for_scripts_among(arguments)
    after_import("torch", partial(_start_the_runtime, on_use))


def turn_off() -> None:
    """What has been rewritten stays so."""
    files.rewriting.is_on = False


def is_used_by_a_library() -> bool:
    """As far as the allocator of this process can tell."""
    runtime = sys.modules.get("placement._redirect.target")
    return bool(runtime and runtime.target.has_held_tensors())


@cache
def _install() -> None:
    names.publish(
        **dict.fromkeys(["seen", "named", "spelled", "entered", "decorator"], _unchanged),
        **dict.fromkeys(["read", "before_backward"], _unchanged),
        **dict.fromkeys(["has_cuda_type", "device_class"], False),
        class_of=type,
        call=_call,
        method=_method,
    )
    loaders.hook()
    tools.hook()
    atexit.register(_outlast_the_builtins)


def _start_the_runtime(on_use: Callable[[], None], torch: ModuleType) -> None:
    import_module("placement._redirect.hooks.install").start(on_use)


# Until torch has been imported, nothing can concern CUDA.


def _unchanged(value: Any, *_: object) -> Any:
    return value


def _call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    if function is exec or function is eval or function is compile:
        return sources.prepared(sys._getframe(1), function, *arguments, **options)
    return partial(function, *arguments, **options) if callable(function) else function


def _method(owner: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if not hasattr(owner, name):
        return partial(getattr, owner, name)
    return _call(getattr(owner, name), *arguments, **options)


def _outlast_the_builtins() -> None:
    """Python takes new builtins away as it ends, before the last `__del__` has run."""
    for module in list(sys.modules.values()):
        variables = vars(module) if type(module) is ModuleType else {}
        if variables.get("__name__") == "__main__" or (
            isinstance(file := variables.get("__file__"), str) and files.is_own(file)
        ):
            names.share_with(variables)
