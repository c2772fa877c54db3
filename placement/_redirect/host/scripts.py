"""TorchScript runs out of a function mode's sight, so each call is judged from outside."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.host import generators, rules
from placement._redirect.host.patches import surround
from placement._redirect.host.sides import CARD, HOST, any_is_the_cards, put, side_of

__tracebackhide__ = True

_uses_the_card: dict[str, bool] = {}


def start() -> None:
    surround(torch._C.ScriptFunction, "__call__", _call)
    surround(torch._C.ScriptMethod, "__call__", _call)
    surround(torch.jit._script.RecursiveScriptModule, "__deepcopy__", _copy)


def _copy(copy: Any, module: Any, memo: Any) -> Any:
    made = copy(module, memo)
    for new, old in zip(made.state_dict().values(), module.state_dict().values(), strict=True):
        put(new, side_of(old))
    return made


def _call(call: Any, script: Any, *arguments: Any, **options: Any) -> Any:
    is_traced = is_dynamo_compiling() or torch._C._is_tracing()
    if is_traced or any_is_the_cards((arguments, *options.values())) or _is_the_cards(script):
        return call(script, *arguments, **options)
    with generators.hosts_as_the_default():
        return put(rules.on_the_host(call, (script, *arguments), options), HOST)


def _is_the_cards(script: Any) -> bool:
    """Return True if it has its weights there, or may move its inputs by itself."""
    owner = getattr(script, "owner", None)
    if owner is not None and any(side_of(each) is CARD for each in _first_weights(owner)):
        return True
    name = (
        script.qualified_name
        if owner is None
        else f"{owner._type().qualified_name()}.{script.name}"
    )
    if name not in _uses_the_card:
        text = script.inlined_graph.str(False)
        _uses_the_card[name] = "cpu:0" in text or "aten::device" in text
    return _uses_the_card[name]


def _first_weights(module: Any) -> list[torch.Tensor]:
    classes: Any = torch._C
    for table in (classes.ParameterDict, classes.BufferDict):
        for _, weight in table(module).items():
            return [weight]
    children = (_first_weights(child) for _, child in classes.ModuleDict(module).items())
    return next(filter(None, children), [])
