"""Gives `traced.py` the calls that name a device, before torch 2.6, whose Dynamo ignores our mode.

Importing this module loads the compiler.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
)
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from placement._redirect.host import traced
from placement._redirect.patches import patch

__tracebackhide__ = True

SEES_OUR_MODE = torch.__version__ >= "2.6"


def start() -> None:
    """Patch an older Dynamo, so that it traces moves and factories by the rules for sides."""
    if not SEES_OUR_MODE:
        patch(TorchInGraphFunctionVariable, "call_function", _trace_function)
        patch(TensorVariable, "call_method", _trace_method)


def _trace_function(trace: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Trace a torch function, by the rules for sides if it may choose the host or the GPU."""
    defaults = [x.device for x in _get_current_function_mode_stack() if type(x) is DeviceContext]
    names_none = "device" not in kwargs or getattr(kwargs["device"], "value", True) is None
    if defaults and any(function.value is each for each in traced.CREATING) and names_none:
        kwargs = {**kwargs, "device": ConstantVariable.create(defaults[-1])}
    name = getattr(function.value, "__name__", "")
    if not traced.may_have_a_rule(name, kwargs) or _is_in_a_rule(tx):
        return trace(function, tx, args, kwargs)
    return _inline(_call_function, tx, [function, *args], kwargs)


def _trace_method(trace: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Trace a tensor's method, by the rules for sides if it may choose the host or the GPU."""
    if not traced.may_have_a_rule(name, kwargs) or _is_in_a_rule(tx):
        return trace(tensor, tx, name, args, kwargs)
    return _inline(_call_method, tx, [ConstantVariable.create(name), tensor, *args], kwargs)


def _inline(function: Any, translator: Any, arguments: Any, options: Any) -> Any:
    """Have Dynamo trace a Python function, on arguments that it is already tracing."""
    return UserFunctionVariable(function).call_function(translator, arguments, options)


def _is_in_a_rule(translator: Any) -> bool:
    """Return True if Dynamo is tracing one of the rules for sides, whose own calls need none."""
    return translator.f_globals.get("__name__") in (__name__, traced.__name__)


def _call_function(function: Any, /, *arguments: Any, **options: Any) -> Any:
    return traced.call(function, arguments, options)


def _call_method(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Call a tensor's method by the rules for sides. An unbound one could not be exported."""

    def method(tensor: Tensor, /, *rest: Any, **named: Any) -> Any:
        return getattr(tensor, name)(*rest, **named)

    return traced.call_by_name(method, name, arguments, options)
