"""A custom autograd function on the host is given gradients that are the host's."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from placement._redirect.host.sides import HOST, put, side_of

__tracebackhide__ = True


def start() -> None:
    original = vars(Function)["apply"]  # a class method, in Python or in C

    @wraps(Function.apply)
    def apply(kind: Any, /, *arguments: Any, **options: Any) -> Any:
        result = original.__get__(None, kind)(*arguments, **options)
        if not is_dynamo_compiling():
            for each in result if isinstance(result, tuple) else (result,):
                if type(each) is Tensor and each.grad_fn and side_of(each) is HOST:
                    each.grad_fn.register_prehook(partial(_mark, each.output_nr))
        return result

    setattr(Function, "apply", classmethod(apply))  # noqa: B010 (it is a method to mypy)


def _mark(position: int, gradients: Any) -> None:
    put(gradients[position], HOST)
