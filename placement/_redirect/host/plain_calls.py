"""Lets Dynamo trace a call directly, if no rule for sides (host or emulated GPU) concerns it.

Tracing through our function mode takes ten times as long. Importing this module loads the compiler.
"""

from __future__ import annotations

from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, torch_function

from placement._redirect.host import traced
from placement._redirect.host.autocast import SPARE
from placement._redirect.host.mode import Sides
from placement._redirect.host.nodes import is_host_node
from placement._redirect.host.old_dynamo import SEES_OUR_MODE
from placement._redirect.patches import patch

__tracebackhide__ = True

_IN_C = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


def start() -> None:
    """Patch Dynamo, so that it goes through our function mode only where a rule may apply."""
    if SEES_OUR_MODE:
        patch(torch_function.SymbolicTorchFunctionState, "call_torch_function_mode", _trace_call)


def _trace_call(
    trace: Any, state: Any, tx: Any, function: Any, types: Any, arguments: Any, options: Any
) -> Any:
    """Trace a call that Dynamo offers to the top function mode, past ours if it is a plain one."""
    is_ours_alone = [type(each.value) for each in state.mode_stack] == [Sides]
    if not (is_ours_alone and not types.items and _is_plain(function, arguments, options, tx)):
        return trace(state, tx, function, types, arguments, options)
    with state._pop_mode_for_inlining():
        return function.call_function(tx, list(arguments), dict(options))


def _is_plain(function: Any, arguments: Any, options: Any, translator: Any) -> bool:
    """Return True if `traced.call` would make this call of Dynamo's variables unchanged."""
    value = getattr(function, "value", None)
    is_torchs = isinstance(function, TorchInGraphFunctionVariable)
    if not (isinstance(value, _IN_C) or (is_torchs and isinstance(value, FunctionType))):
        return False
    if traced.may_have_a_rule(value.__name__, options) or value.__name__ in traced.KNOWN_AS_METHODS:
        return False
    if traced.follows_a_default_device(value):
        return False
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(SPARE)):
        return True
    nodes = (each.as_proxy().node for each in arguments if isinstance(each, TensorVariable))
    return not all(is_host_node(each, translator.output) for each in nodes)
