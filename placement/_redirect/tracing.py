"""Lets `torch.compile` pass through our code with no graph break."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from placement._core.imports import after_import
from placement._errors import PACKAGE_FOLDER
from placement._redirect.patches import patch

__tracebackhide__ = True

_CACHED = type(cache(abs))
_NEVER_COMPILED = ("placement._redirect", "placement._core.mode_calls", "placement._core.like_nccl")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Decorate a function so that `torch.compile` calls it instead of tracing it.

    Its arguments and result must be constants. It is called again before each compiled run.
    """

    def call_untraced(*arguments: Any, **options: Any) -> Any:
        """Call the function directly, or under `torch.compile` as a guarded constant."""
        if not is_dynamo_compiling():
            return function(*arguments, **options)
        from placement._move.compiled import live_answer

        return live_answer(_call_with_pairs, function, arguments, tuple(options.items()))

    return cast(_Function, call_untraced)


def _call_with_pairs(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    """Call a function whose keyword arguments are given as (name, value) pairs."""
    return function(*arguments, **dict(options))


def prepare_dynamo(eval_frame: Any) -> None:
    """Patch Dynamo, once it is loaded, so that it passes through our hooks."""
    _skip_our_frames(eval_frame)
    patch(torch._guards.GuardsSet, "add", _add_unless_synthetic)
    after_import("torch._dynamo.variables.functions", _never_resume_in_our_frames)


def _never_resume_in_our_frames(module: Any) -> None:
    """Keep `nested_graph_breaks` out of our functions. Resumed there, `x[i:]` would give `x[i]`."""
    if hasattr(kind := module.UserFunctionVariable, name := "should_allow_nested_graph_breaks"):
        patch(kind, name, lambda may, each: may(each) and not _is_ours(each.get_filename()))


def _is_ours(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER)


def _add_unless_synthetic(add: Any, guards: Any, guard: Any, /, **options: Any) -> None:
    """Add a guard, unless it is on a `Parameter` that the compiled code itself creates.

    Our hooks ask for its type, and torch/_dynamo/guards.py would fail to find it by name.
    """
    if "SYNTHETIC_LOCAL[" not in (guard.name or ""):
        add(guards, guard, **options)


def _skip_our_frames(eval_frame: Any) -> None:
    """Tell Dynamo never to compile a loaded function of the redirect's as a frame of its own.

    Between two graphs, it would otherwise take each of our calls for a new program.
    """
    if torch.distributed.is_available():
        import_module("placement._redirect.cuda.collectives")  # which may first be needed there
    for name, module in list(sys.modules.items()):
        if name.startswith(_NEVER_COMPILED):
            for code in _code_in(vars(module), module.__file__):
                eval_frame.skip_code(code)


def _code_in(variables: Any, file: str | None) -> Iterator[CodeType]:
    """Yield the code objects from `file` among a namespace's functions and classes."""
    for value in list(variables.values()):
        if isinstance(value, _CACHED):
            value = value.__wrapped__
        if isinstance(value, FunctionType):
            yield from _nested_code(value.__code__, file)
        elif isinstance(value, type) and value.__module__.startswith("placement._redirect"):
            yield from _code_in(vars(value), file)


def _nested_code(code: CodeType, file: str | None) -> Iterator[CodeType]:
    """Yield a code object and all that are nested in it, if it comes from `file`."""
    if code.co_filename == file:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _nested_code(constant, file)
