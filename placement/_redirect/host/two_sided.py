"""Runs a graph of `torch.compile` that must tell the host from the emulated GPU as it runs.

Compiled code has only one generator and one autocast. Importing this module loads the compiler.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node

from placement._redirect.host import autocast, generators, mode, opaque_calls, rules
from placement._redirect.host.callbacks import call_program_code
from placement._redirect.host.nodes import items_of
from placement._redirect.host.old_dynamo import SEES_OUR_MODE
from placement._redirect.host.saved_tensors import program
from placement._redirect.host.sides import HOST, gpu, mark_side

__tracebackhide__ = True

_AUTOCASTS = ("_enter_autocast", "wrap_with_autocast")  # the second is in exported programs


def is_needed(
    nodes: list[Any], draws: dict[Node, bool], is_on_host: Callable[[Node], bool], output: Any
) -> bool:
    """Return True if compiling these nodes would mix up the host and the emulated GPU.

    `draws` says whether each random node is the host's, and `output` is Dynamo's `OutputGraph`.
    """
    backwards = [
        output.nn_modules[each.args[1].target].graph for each in nodes if _applies_a_function(each)
    ]
    draws_later = any(draws[each] for each in draws if each.graph in backwards)
    is_cast_wrongly = any(map(is_on_host, _miscast_if_on_the_host(nodes)))
    # Compiled code marks only its results, and may reuse a marked tensor's memory for any other.
    opaque = filter(opaque_calls.is_opaque, nodes)
    ends = (x for each in opaque for x in (*each.all_input_nodes, each, *items_of(each)))
    asks = gpu.is_in_use and any(map(is_on_host, ends))
    asks |= gpu.is_in_use and any(map(opaque_calls.needs_the_host, nodes))
    asks |= gpu.is_in_use and program.has_pack_hooks and any(map(is_on_host, _recorded(nodes)))
    return is_cast_wrongly or draws_later or asks or len(set(draws.values())) > 1


def _recorded(nodes: list[Node]) -> list[Node]:
    """Return the calls that autograd records, whose saved tensors a pack hook may ask about."""
    calls = (each for each in nodes if each.op.startswith("call") and _is_floating(each))
    return [each for each in calls if each.meta["example_value"].requires_grad]


def _is_floating(node: Node) -> bool:
    """Return True if the node's value is a floating-point tensor."""
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and value.is_floating_point()


def _applies_a_function(node: Node) -> bool:
    """Return True if the node applies a custom autograd function."""
    return getattr(node.target, "__name__", "") == "autograd_function_apply"


def _miscast_if_on_the_host(nodes: list[Node]) -> list[Node]:
    """Return the calls that, if on the host, compiling would run under the wrong autocast."""
    if not autocast.register_cuda_policies.cache_info().currsize:
        return []
    calls = [each for each in nodes if each.op.startswith("call") and _is_floating(each)]
    entries = (each for each in nodes if getattr(each.target, "__name__", "") in _AUTOCASTS)
    entered = {each.args[0] for each in entries}
    kinds = [autocast.SPARE] if SEES_OUR_MODE else [autocast.SPARE, "cpu"]
    if any(kind in entered or torch.is_autocast_enabled(kind) for kind in kinds):
        return calls
    # The whole backward pass is traced under the caller's autocast.
    return _recorded(nodes) if torch.is_autocast_enabled("cpu") else []


def without_compiling(graph: GraphModule, is_on_host: Callable[[Node], bool]) -> Any:
    """Return a graph's uncompiled `forward`, with the host's generator and autocast in host calls.

    The graph is rewritten in place, and its activation checkpoints become plain calls.
    """
    parts = [each for each in graph.modules() if isinstance(each, GraphModule)]
    calls = [(part, node) for part in parts for node in part.graph.nodes if node.op[:4] == "call"]
    of_the_host = {node for _, node in calls if is_on_host(node)}
    for part, node in calls:
        if node.target is tag_activation_checkpoint:
            node.target, node.kwargs = _keep_activations, {}
        elif not isinstance(node.target, HigherOrderOperator):  # whose own nodes have sides
            node.target = _on_its_side(part, node, node in of_the_host)
            node.op = "call_function"
    for part in parts:
        part.recompile()
    return graph.forward


def _on_its_side(graph: GraphModule, node: Node, is_on_host: bool) -> Any:
    """Return a function that makes a node's call with the host's or the emulated GPU's state."""
    kind = node.op
    target: Any = node.target
    if opaque_calls.is_opaque(node):  # which may use both sides
        return lambda *arguments, **options: call_program_code(target, *arguments, **options)

    def call(*arguments: Any, **options: Any) -> Any:
        """Call the function, method or submodule that the node names."""
        function: Any = graph.get_submodule(str(target)) if kind == "call_module" else target
        if kind == "call_method":
            function, arguments = getattr(arguments[0], function), arguments[1:]
        # In a backward pass our mode is on, and would take the graph's `cpu` for the host.
        function = partial(mode.call_without_mode, function)
        if not is_on_host:
            return function(*arguments, **options)
        with generators.using_generator_of(HOST):
            return mark_side(rules.call_on_the_host(function, arguments, options), HOST)

    return call


def _keep_activations(region: GraphModule, *inputs: Any) -> Any:
    """Run a checkpoint's region plainly.

    torch/_higher_order_ops/wrap.py leaves it to the compiler to repeat the region's draws, so
    recomputing it would give wrong gradients.
    """
    return region(*inputs)
