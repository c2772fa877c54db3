"""Hooks the ways in which Python and its tools load a file. This module imports no torch.

Rewritten code is never cached: it would spoil a later run under plain Python.
"""

from __future__ import annotations

import sys
from functools import wraps
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from placement._core.imports import after_import
from placement._errors import warn_once
from placement._redirect.rewrite import files
from placement._redirect.rewrite.sources import compile_if_own, compile_own

__tracebackhide__ = True

# Each compiles the program's code by itself. A function among its globals hides the builtin.
_TOOLS = (
    *("runpy", "cProfile", "profile", "bdb", "trace", "timeit", "doctest", "coverage.execfile"),
    *("_pytest.skipping", "IPython.core.interactiveshell", "IPython.utils.py3compat"),
)
_PROFILERS = ("cProfile", "profile")
_PYTESTS_CACHE = ("_read_pyc", "_write_pyc")


def hook() -> None:
    get_code = SourceFileLoader.get_code

    @wraps(get_code)
    def get_rewritten_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if name in _TOOLS:  # with `-m`, it is about to run as `__main__`
            _hook_a_tool(name, sys.modules.get(name) or sys.modules["__main__"])
        if not files.is_to_be_rewritten(str(loader.path)):
            return get_code(loader, name)
        if type(loader).source_to_code is not SourceFileLoader.source_to_code:
            warn_once(
                type(loader),
                f"{name} is not redirected, since {type(loader).__name__} compiles it in a way of "
                "its own. Turn that import hook off.",
            )
            return get_code(loader, name)
        code: CodeType = compile_own(loader.get_data(loader.path), loader.path, "exec")
        return code

    SourceFileLoader.get_code = get_rewritten_code  # type: ignore[method-assign, assignment]
    import_module("runpy")  # it is frozen, so no loader of files sees it
    for name in sys.modules.keys() & _TOOLS:
        _hook_a_tool(name, sys.modules[name])
    after_import("_pytest.assertion.rewrite", _hook_pytest)


def _hook_a_tool(name: str, tool: ModuleType) -> None:
    vars(tool)["compile"] = compile_if_own
    if name in _PROFILERS:
        vars(tool)["exec"] = _exec_rewritten


def _exec_rewritten(code: Any, *scopes: Any) -> None:
    exec(compile_if_own(code, "<string>", "exec") if isinstance(code, str) else code, *scopes)


def _hook_pytest(rewriter: ModuleType) -> None:
    """It compiles a test once it has rewritten the asserts, so they still show what was written."""
    read, write = (vars(rewriter).get(name) for name in _PYTESTS_CACHE)
    if not (read and write):
        warn_once("pytest", "Test files are not redirected in this pytest. Add --assert=plain.")
        return

    def read_unless_own(source: Any, *arguments: Any) -> Any:
        return None if files.is_own(str(source)) else read(source, *arguments)

    def write_unless_own(state: Any, code: CodeType, *arguments: Any) -> Any:
        return not files.is_own(code.co_filename) and write(state, code, *arguments)

    _hook_a_tool(rewriter.__name__, rewriter)
    vars(rewriter).update(zip(_PYTESTS_CACHE, (read_unless_own, write_unless_own), strict=True))
