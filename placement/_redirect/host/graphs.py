"""Runs the graphs of `torch.compile`, which say only `cpu`. Importing this loads the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule, Interpreter, Node

from placement._redirect.host import generators, mode
from placement._redirect.host.nodes import IS_HOSTS, holds_tensors, is_hosts
from placement._redirect.host.patches import surround
from placement._redirect.host.sides import HOST, put, side_of

__tracebackhide__ = True


def start() -> None:
    setattr(Tensor, IS_HOSTS, property(lambda tensor: side_of(tensor) is HOST))
    surround(OutputGraph, "call_user_compiler", _compile)
    # Its key knows nothing of our autocast, so plain Python would find our graphs, and we its.
    if hasattr(torch._functorch.config, "enable_autograd_cache"):
        torch._functorch.config.enable_autograd_cache = False


def _compile(compile_: Any, output: Any, graph: GraphModule, *arguments: Any) -> Callable[..., Any]:
    def has_hosts(node: Any) -> bool:
        is_a_tensor = isinstance(node, Node) and holds_tensors(node.meta.get("example_value"))
        return is_a_tensor and is_hosts(node, output.graph)

    nodes = list(graph.graph.nodes)
    of_the_host = [n for n, each in enumerate(nodes[-1].args[0]) if has_hosts(each)]
    draws = {each: has_hosts(each) for each in nodes if generators.is_random(each.target)}
    if len(set(draws.values())) > 1:
        run = _DrawingOnBothSides(graph, {each for each in draws if draws[each]}).run_anew
    else:
        run = mode.without(compile_, output, graph, *arguments)
        run = generators.hosts_as_the_default()(run) if any(draws.values()) else run

    def run_and_mark(*inputs: Any) -> Any:
        results = mode.without(run, *inputs)
        for position in of_the_host:
            put(results[position], HOST)
        return results

    return run_and_mark


class _DrawingOnBothSides(Interpreter):
    """Runs a graph one node at a time, since compiled code has only one generator."""

    def __init__(self, graph: GraphModule, of_the_host: set[Node]) -> None:
        super().__init__(graph)
        self._of_the_host = of_the_host

    def run_anew(self, *inputs: Any) -> Any:
        return _DrawingOnBothSides(self.module, self._of_the_host).run(*inputs)  # type: ignore[arg-type]

    def run_node(self, n: Node) -> Any:
        if n not in self._of_the_host:
            return super().run_node(n)
        with generators.hosts_as_the_default():
            return super().run_node(n)
