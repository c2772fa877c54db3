"""Asks Dynamo about a callable that it is tracing. Importing this module loads the compiler."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.comptime import comptime

__tracebackhide__ = True

# A method of a list or a dict, say, and a function in an `lru_cache`.
_WITH_NO_TYPE = ("GetAttrVariable", "CallMethodVariable", "WrapperUserFunctionVariable")
_answers: list[bool] = []


def can_be_inspected(function: Any) -> bool:
    """Return False if asking for the type of a traced callable would break the graph."""
    comptime(_push_answer)
    return _pop_answer()  # type: ignore[no-any-return]


def _push_answer(context: Any) -> None:
    """Queue for `_pop_answer` whether Dynamo knows the type of the traced frame's `function`."""
    variable = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _answers.append(type(variable.realize()).__name__ not in _WITH_NO_TYPE)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _pop_answer() -> bool:
    """Remove and return the last answer, as a compile-time constant."""
    return _answers.pop()
