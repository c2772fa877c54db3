"""Tracks sides through `torch.compile`'s graphs, in which every device is plain `cpu`.

Importing this module loads the compiler.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import convert_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import has_torch_function
from torch._dynamo.variables import (
    ConstantVariable,
    NumpyNdarrayVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    torch_function,
)
from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx import GraphModule, Node

from placement._core.imports import after_import
from placement._redirect.host import (
    compile_time,
    generators,
    gpu_features,
    missing_kernels,
    mode,
    old_dynamo,
    opaque_calls,
    plain_calls,
    subgraphs,
    traced,
    two_sided,
)
from placement._redirect.host.exported_calls import note_side, noted_side
from placement._redirect.host.nodes import (
    IS_ON_HOST,
    READ_FROM,
    end_of,
    holds_tensors,
    is_host_node,
)
from placement._redirect.host.sides import GPU, HOST, mark_side, side_of
from placement._redirect.patches import patch

__tracebackhide__ = True


def start() -> None:
    """Patch Dynamo, so that compiled graphs keep host tensors apart from the emulated GPU's.

    This also turns off AOTAutograd's cache, whose key ignores our autocast kernels.
    """
    setattr(Tensor, IS_ON_HOST, property(lambda tensor: side_of(tensor) is HOST))
    patch(OutputGraph, "call_user_compiler", _compile_graph)
    patch(TensorVariable, "method_attr_device", _read_device)
    if hasattr(convert_frame, "trace_frame"):
        patch(convert_frame, "trace_frame", _trace_with_modes)
    patch(torch_function, "can_dispatch_torch_function", _goes_to_an_override)
    if hasattr(TorchInGraphFunctionVariable, "torch_function_override_enabled"):
        patch(TorchInGraphFunctionVariable, "torch_function_override_enabled", _is_overridden)
    patch(runtime_wrappers, "call_func_at_runtime_with_args", _run_compiled_pass)
    # A backward graph is compiled late, outside `_compile_graph`, and its `cpu` names no side.
    after_import(
        "torch._inductor.compile_fx",
        lambda module: patch(module, "fx_codegen_and_compile", mode.call_without_mode),
    )
    for part in (subgraphs, opaque_calls, compile_time, missing_kernels, old_dynamo, plain_calls):
        part.start()
    # This cache's key ignores our autocast kernels, so plain runs would share our graphs.
    if hasattr(torch._functorch.config, "enable_autograd_cache"):
        torch._functorch.config.enable_autograd_cache = False
    # Inductor's key ignores what a fake kernel answers, which may differ from a plain run's.
    if hasattr(config := getattr(torch.compiler, "config", None), "cache_key_tag"):
        config.cache_key_tag += "+placement"  # type: ignore[union-attr]


def _trace_with_modes(trace: Any, *arguments: Any, **options: Any) -> Any:
    """Trace a frame with the active function modes, which torch 2.13's strict export leaves out."""
    call = inspect.signature(trace).bind(*arguments, **options)
    if call.arguments["tf_mode_stack"] or not torch._C._len_torch_function_stack():
        return trace(*arguments, **options)
    with (modes := vars(convert_frame)["torch_function_mode_stack_state_mgr"]):
        call.arguments["tf_mode_stack"] = list(modes.stack)
        return trace(*call.args, **call.kwargs)


def _goes_to_an_override(check: Any, translator: Any, arguments: Any, options: Any) -> bool:
    """Return True if Dynamo should offer a call to `__torch_function__`.

    For that, torch/_dynamo/variables/builtin.py turns an operator into a tensor's method, which
    suits neither a NumPy value nor `x == None`. So our mode alone is not offered those.
    """
    if not check(translator, arguments, options):
        return False
    has_an_array = any(isinstance(each, NumpyNdarrayVariable) for each in arguments)
    constants = (each for each in arguments if isinstance(each, ConstantVariable))
    has_none = len(arguments) == 2 and any(each.value is None for each in constants)
    if not (has_an_array or has_none) or any(map(has_torch_function, arguments)):
        return True
    state = getattr(translator, "symbolic_torch_function_state", None)
    return state is None or len(state.mode_stack) > 1


def _is_overridden(check: Any, function: Any, translator: Any, *arguments: Any) -> bool:
    """Return True if Dynamo should offer a torch function to a mode, as it may until tracing ends.

    After that it still wraps a float result in a tensor, for which a traced mode would give None.
    An older Dynamo offers only some of the factories.
    """
    if translator.output.should_exit:
        return False
    if any(function.value is each for each in traced.CREATING):
        return bool(torch_function.can_dispatch_torch_function(translator, *arguments))
    return bool(check(function, translator, *arguments))


def _run_compiled_pass(run: Any, /, *arguments: Any, **options: Any) -> Any:
    """Run a graph of AOTAutograd's, with our mode off in backward, where `cpu` names no side."""
    is_backward = torch._C._current_graph_task_id() != -1
    return (partial(mode.call_without_mode, run) if is_backward else run)(*arguments, **options)


def _read_device(read: Any, tensor: Any, *arguments: Any) -> Any:
    """Trace `Tensor.device`, and record its tensor, since `cpu` may be host or emulated GPU."""
    if (device := read(tensor, *arguments)) is not None:
        vars(device)[READ_FROM] = tensor.as_proxy().node
    return device


def _compile_graph(
    compile_: Any, output: Any, graph: GraphModule, *arguments: Any
) -> Callable[..., Any]:
    """Compile a Dynamo graph into a function that marks which outputs are on the host.

    It runs uncompiled if compiled code would mix up the two sides, or only a GPU's could be made.
    """

    def is_host_tensor(node: Any) -> bool:
        """Return True if the node's value is a tensor on the host, or a list of those."""
        is_a_tensor = isinstance(node, Node) and holds_tensors(node.meta.get("example_value"))
        return is_a_tensor and is_host_node(node, output)

    results = end_of(graph.graph).args[0]
    of_the_host = [n for n, each in enumerate(results) if is_host_tensor(each)]
    parts = (each.graph for each in graph.modules() if isinstance(each, GraphModule))
    nodes = [each for part in parts for each in part.nodes]
    draws = {each: is_host_tensor(each) for each in nodes if generators.is_random(each.target)}
    is_two_sided = two_sided.is_needed(nodes, draws, is_host_tensor, output)
    if output.export:  # an exported graph has each node's side
        for each in nodes:
            is_a_call = each.op.startswith("call") and not opaque_calls.is_opaque(each)
            if is_a_call and holds_tensors(each.meta.get("example_value")) and not noted_side(each):
                note_side(each, HOST if is_host_tensor(each) else GPU)
    is_refused = any(map(gpu_features.needs_a_gpus_compiler, nodes))
    if (is_two_sided or is_refused) and not output.export:
        run = two_sided.without_compiling(graph, is_host_tensor)
    else:
        run = mode.call_without_mode(compile_, output, graph, *arguments)
        run = generators.using_generator_of(HOST)(run) if any(draws.values()) else run

    def run_and_mark(*inputs: Any) -> Any:
        """Run the graph with our function mode off, and mark its host outputs."""
        results = mode.call_without_mode(run, *inputs)
        for position in of_the_host:
            mark_side(results[position], HOST)
        return results

    return run_and_mark
