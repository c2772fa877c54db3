"""`compile`, `exec` and `eval`, with the rewrite. This module imports no torch."""

from __future__ import annotations
import __future__

import ast
import copy
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

from placement._redirect.rewrite import files, names
from placement._redirect.rewrite.tree import rewrite

__tracebackhide__ = True

pythons_compile = compile  # `tools` may put another among the builtins
_DEEPER = 4


def compile_own(
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = True,
    optimize: int = -1,
    **options: Any,
) -> Any:
    if flags & ast.PyCF_ONLY_AST:
        return pythons_compile(source, filename, mode, flags, True, optimize, **options)

    def rewritten() -> Any:
        tree: Any
        if isinstance(source, ast.AST):
            tree = copy.deepcopy(source)
        else:
            only_parse = flags | ast.PyCF_ONLY_AST
            tree = pythons_compile(source, filename, mode, only_parse, True, **options)
        rewrite(tree)
        return pythons_compile(tree, filename, mode, flags, True, optimize)

    with suppress(RecursionError):
        return rewritten()
    # Python compiles text that is several times as deep as its limit, but no such tree.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit * _DEEPER)
    try:
        return rewritten()
    finally:
        sys.setrecursionlimit(limit)


def compile_if_own(source: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
    """For a tool that compiles the program's files by itself."""
    is_own = files.is_to_be_rewritten(os.fsdecode(filename))
    return (compile_own if is_own else _compile)(source, filename, *arguments, **options)


def _compile(
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = True,
    *arguments: Any,
    **options: Any,
) -> Any:
    return pythons_compile(source, filename, mode, flags, True, *arguments, **options)


def prepared(
    caller: FrameType, function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Callable[[], Any]:
    """One of the three, ready to be called from `caller`, whose variables and futures it uses."""
    if function is compile:
        return partial(inheriting, compile_own, caller, *arguments, **options)
    if not arguments:
        return partial(function, **options)
    code, *scopes = arguments
    if isinstance(code, (str, bytes)):
        blanks: Any = " \t" if isinstance(code, str) else b" \t"
        text = code.lstrip(blanks) if function is eval else code
        code = compile_own(text, "<string>", function.__name__, _futures_of(caller))
    variables = scopes[0] if scopes else options.get("globals")
    if isinstance(variables, dict) and isinstance(code, CodeType) and _lacks_our_names(variables):
        names.share_with(variables)
    return partial(function, code, *scopes, **options)


def _futures_of(frame: FrameType) -> int:
    return frame.f_code.co_flags & __future__.annotations.compiler_flag


def inheriting(
    function: Callable[..., Any],
    caller: FrameType,
    /,
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = False,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Call a function like `compile` as if from `caller`, whose future statements it inherits."""
    flags |= 0 if dont_inherit else _futures_of(caller)
    return function(source, filename, mode, flags, True, *arguments, **options)


def _lacks_our_names(variables: dict[str, Any]) -> bool:
    usual = sys.modules["builtins"]
    given = variables.get("__builtins__", usual)
    return given is not usual and given is not vars(usual)
