"""Lets `torch.compile` pass through our code with no graph break."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

__tracebackhide__ = True

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """For a question whose arguments and answer are constants. It is asked before each run."""

    def ask(*arguments: Any, **options: Any) -> Any:
        if not is_dynamo_compiling():
            return function(*arguments, **options)
        from placement._move.compiled import live_answer

        return live_answer(_ask, function, arguments, tuple(options.items()))

    return cast(_Function, ask)


def _ask(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    return function(*arguments, **dict(options))


def never_compile_alone(eval_frame: Any) -> None:
    """Between two graphs, the compiler would take each of our calls for a program of its own."""
    for name, module in list(sys.modules.items()):
        if name.startswith("placement._redirect"):
            for code in _code_in(vars(module), module.__file__):
                eval_frame.skip_code(code)


def _code_in(variables: Any, file: str | None) -> Iterator[CodeType]:
    for value in list(variables.values()):
        if isinstance(value, FunctionType):
            yield from _within(value.__code__, file)
        elif isinstance(value, type) and value.__module__.startswith("placement._redirect"):
            yield from _code_in(vars(value), file)


def _within(code: CodeType, file: str | None) -> Iterator[CodeType]:
    if code.co_filename == file:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _within(constant, file)
