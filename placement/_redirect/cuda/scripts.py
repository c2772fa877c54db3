"""TorchScript compiles a file's text, which still says `cuda`. So its graphs are edited instead."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from placement._redirect.devices import real
from placement._redirect.target import target

__tracebackhide__ = True

_MAY_CONCERN_CUDA = re.compile(r"cuda|prim::type\b|aten::device")
_STRINGS = """
  %cuda : str = prim::Constant[value="cuda"]()
  %real : str = prim::Constant[value="{kind}"]()
  %all : int = prim::Constant[value=-1]()"""
# For each operator, the type of its argument and what takes its place.
_EDITS = {
    "aten::cuda": ("Tensor", """
  %device : Device = prim::Constant[value="{device}"]()
  %none : NoneType = prim::Constant()
  %no : bool = prim::Constant[value=0]()
  %result : Tensor = aten::to(%given, %device, %none, %no, %no)"""),
    "aten::device": ("str", _STRINGS + """
  %name : str = aten::replace(%given, %cuda, %real, %all)
  %result : Device = aten::device(%name)"""),
    "prim::type": ("Device", _STRINGS + """
  %name : str = prim::type(%given)
  %result : str = aten::replace(%name, %real, %cuda, %all)"""),
    "prim::is_cuda": ("Tensor", _STRINGS + """
  %device : Device = prim::device(%given)
  %name : str = prim::type(%device)
  %result : bool = aten::eq(%name, %real)"""),
}  # fmt: skip


def script(
    function: Any, obj: Any, optimize: Any = None, _frames_up: int = 0, *more: Any, **options: Any
) -> Any:
    return redirected(function(obj, optimize, _frames_up + 1, *more, **options))


def redirected(scripted: Any) -> Any:
    """Before its first call, when torch takes a copy of each graph."""
    for graph in _graphs_of(scripted):
        if _MAY_CONCERN_CUDA.search(_inlined(graph).str(False)):
            _edit(graph)
    return scripted


def _graphs_of(scripted: Any) -> Iterator[Any]:
    if isinstance(scripted, torch.jit.ScriptFunction):
        yield scripted.graph
    elif isinstance(scripted, torch.jit.ScriptModule):
        for module in scripted.modules():
            compiled: Any = module._c
            yield from (compiled._get_method(name).graph for name in compiled._method_names())


def _inlined(graph: Any) -> Any:
    copy = graph.copy()
    torch._C._jit_pass_inline(copy)
    return copy


def _edit(graph: Any) -> None:
    torch._C._jit_pass_inline(graph)
    if any("autocast" in str(node) for node in graph.findAllNodes("prim::CreateObject")):
        target.refuse("Autocast inside TorchScript", "Put the autocast around the scripted call.")
    for node in graph.findAllNodes("aten::device"):
        if isinstance(name := next(node.inputs()).toIValue(), str) and node.inputsSize() == 1:
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insertConstant(torch.device(name)))
            node.destroy()
    for node in graph.findAllNodes("prim::Constant"):
        if isinstance(device := node.output().toIValue(), torch.device) and device.type == "cuda":
            node.s_("value", str(real(device)))
    for operator, (kind, body) in _EDITS.items():
        if graph.findAllNodes(operator):
            device = real("cuda") if operator == "aten::cuda" else None
            head, tail = f"graph(%given : {kind}):", "\n  return (%result)"
            torch._C._jit_pass_custom_pattern_based_rewrite_graph(
                f"{head}\n  %result = {operator}(%given){tail}",
                head + body.format(kind=target.backend.device_type, device=device) + tail,
                graph,
            )
