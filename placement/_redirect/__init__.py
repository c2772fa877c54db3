"""Runs code that was written for CUDA on the available device, by rewriting it as it loads.

`rewrite/` changes the code, `hooks/` is what the new code calls, and `cuda/` has the stand-ins for
torch's CUDA interface. `host/` emulates a GPU on the CPU. torch is not imported before the program
imports it.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from placement._core.imports import after_import
from placement._core.origin import origin_of
from placement._redirect.rewrite import files, loaders, names, sources, tools
from placement._redirect.rewrite.comparisons import compare
from placement._redirect.traits import Traits

__tracebackhide__ = True


def turn_on(
    named: dict[str, bool],
    traits: Traits,
    on_use: Callable[[], None] = lambda: None,
    arguments: Iterable[str] = (),
) -> None:
    """Hook imports, so that code loaded from now on sees CUDA, and patch torch once it loads.

    `named` maps package names to whether to redirect them. `on_use` is called when the program
    first puts something on the device. `arguments` are the program's, and may name a script that it
    compiles by itself.
    """
    files.rewriting.is_on, files.rewriting.named = True, named
    files.rewriting.marks_steps = traits.has_steps
    files.rewriting.marks_dtypes = traits.lacks_float64
    _install_import_hooks()
    tools.hook_for_scripts_among(arguments)
    after_import("torch", partial(_start_the_runtime, traits.device_type, on_use))


def turn_off() -> None:
    """Stop rewriting the code that loads. Code that is already rewritten stays redirected."""
    files.rewriting.is_on = False


def note_the_devices() -> bool:
    """Record the devices that this process has used, for the report. Return False if none."""
    runtime = sys.modules.get("placement._redirect.target")
    return bool(runtime and runtime.target.note_the_devices())


def libraries_imported_too_early() -> list[str]:
    """Return the libraries that would see CUDA, had they been imported after `turn_on`."""
    # A module moves to the end of `sys.modules` as its import ends. So what torch itself imports
    # lies between torch's first submodule and torch.
    order = list(sys.modules)
    first = next(n for n, name in enumerate(order) if name.startswith("torch."))
    of_torch, early = set(order[first : order.index("torch")]), set()
    for name, file in _loaded_module_files():
        is_a_library = "." not in name and name not in of_torch and origin_of(file).module
        if is_a_library and not files.is_redirected(file) and files.is_chosen(file):
            early.add(name)
    return sorted(early)


def _loaded_module_files() -> Iterator[tuple[str, str]]:
    """Yield the name and file of each imported module."""
    for name, module in list(sys.modules.items()):
        # `getattr` would make a lazy module load.
        if isinstance(file := _variables_of(module).get("__file__"), str):
            yield name, file


def _variables_of(module: object) -> dict[str, Any]:
    """Return a module's globals without making a lazy module load, or {} for a non-module."""
    is_a_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_a_module else {}


@cache
def _install_import_hooks() -> None:
    """Patch the import system and tools such as pdb, and add placeholder hooks to the builtins."""
    names.publish(
        **dict.fromkeys(["read_attribute", "read_device_field", "as_cuda_device"], _unchanged),
        **dict.fromkeys(["context_device", "comparable", "match_subject", "named"], _unchanged),
        **dict.fromkeys(["callee", "converter", "decorator", "receiver"], _unchanged),
        **dict.fromkeys(["before_read", "before_backward"], _unchanged),
        device_class=None,
        class_of=type,
        compare=compare,
        prepare_call=_prepare_call,
    )
    loaders.hook()
    tools.hook()
    atexit.register(_copy_hooks_into_modules)


def _start_the_runtime(device_type: str, on_use: Callable[[], None], torch: ModuleType) -> None:
    """Patch torch, now that it is imported, and replace the placeholder hooks with real ones."""
    import_module("placement._redirect.hooks.install").start(device_type, on_use)


# Until torch has been imported, nothing can concern CUDA.


def _unchanged(value: Any, *_: object) -> Any:
    """Return the value unchanged, as a placeholder for a hook."""
    return value


def _prepare_call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Bind the arguments of a call, rewriting any source for `exec`, `eval` or `compile`."""
    if function is exec or function is eval or function is compile:
        return sources.prepare_call(sys._getframe(1), function, *arguments, **options)
    return partial(function, *arguments, **options) if callable(function) else function


def _copy_hooks_into_modules() -> None:
    """Copy the hooks into each redirected module's globals, at exit.

    Python removes added builtins as it shuts down, before the last `__del__` has run.
    """
    redirected = (name for name, file in _loaded_module_files() if files.is_redirected(file))
    for name in ("__main__", *redirected):
        names.copy_hooks_into(_variables_of(sys.modules.get(name)))
