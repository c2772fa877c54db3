"""Looks behind a tensor that `torch.compile` is tracing. Importing this loads the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

_found: list[Any] = [None]


def ask_of_the_input(question: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Asks about the graph's input whose bytes it shares. None if the graph computes it.

    The answer is not checked again before later runs.
    """
    comptime(_find_the_input)
    return _answer(question)


def _find_the_input(context: Any) -> None:
    traced = context.get_local("tensor").as_proxy().node.meta["example_value"]
    shares_bytes = vars(torch._C)["_is_alias_of"]
    inputs = (node.meta for node in context.graph().nodes if "grapharg" in node.meta)
    tensors = (each for each in inputs if isinstance(each.get("example_value"), Tensor))
    same = (each for each in tensors if shares_bytes(each["example_value"], traced))
    _found[0] = next((each["grapharg"].example for each in same), None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer(question: Callable[[Tensor], Any]) -> Any:
    real, _found[0] = _found[0], None
    return None if real is None else question(real)
