"""Keeps sides (host or emulated GPU) through `torch.export`, as notes on the graph's nodes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

from placement._core.imports import after_import
from placement._redirect.host import exported_regions, mode, old_exports
from placement._redirect.host.exported_calls import (
    index_the_lines,
    is_noted_as_a_move,
    note_side,
    noted_side,
    with_side,
)
from placement._redirect.host.sides import GPU, HOST, has_a_mark, mark_side, side_named, side_of
from placement._redirect.operators import runs_program_code
from placement._redirect.patches import patch

__tracebackhide__ = True

_WEIGHTS_NOTE = "placement_weights_on_gpu"
aten = torch.ops.aten


def start() -> None:
    """Patch `torch.export`, so that each tensor stays on the host or on the emulated GPU."""
    patch(FakeTensorMode, "from_tensor", _make_fake)
    patch(FakeTensor, "__new__", _new_fake)
    after_import("torch.export._trace", _patch_the_export)
    after_import("torch.export.passes", lambda module: patch(module, "move_to_device_pass", _move))
    patch(torch.export, "load", _load)
    patch(torch.export, "save", _save)
    patch(GraphModule, "recompile", index_the_lines)
    after_import("torch._higher_order_ops.wrap", exported_regions.start)
    old_exports.start()


def _patch_the_export(module: Any) -> None:
    """Patch `torch.export._trace`, so that a strict export has our mode on only for Dynamo.

    torch then traces Dynamo's graph again, and there `cpu` names no side.
    """
    patch(module, "_export", _export)
    patch(module, "_export_to_torch_ir", mode.call_with_mode)


def _new_fake(new: Any, /, *arguments: Any, **options: Any) -> Any:
    """Create a fake tensor on `cpu` for `cpu:0`, as a real one is, or the two would not combine."""
    arguments, options = with_side(HOST, arguments, options)
    return new(*arguments, **options)


def _make_fake(make: Any, fake_mode: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
    """Make a fake tensor that is on the same side (host or emulated GPU) as the real one."""
    fake = make(fake_mode, tensor, *arguments, **options)
    is_plain = type(tensor) in (Tensor, Parameter) and isinstance(fake, Tensor)
    with torch._C.DisableTorchFunction():
        return mark_side(fake, side_of(tensor)) if is_plain and tensor.is_cpu else fake


def _export(export: Any, module: Any, *arguments: Any, **options: Any) -> Any:
    """Export an `nn.Module`, noting which calls, weights and constants are on the emulated GPU."""
    is_strict = options.get("strict", True)
    run = partial(mode.call_without_mode, export) if is_strict else export
    program = run(module, *arguments, **options)
    lift = aten.lift_fresh_copy.default  # which reads the data of a `torch.tensor`
    is_on_gpu: dict[Node, bool] = {}
    held = dict(_held_tensors(program))
    for node in _nodes_of(program):
        if not (isinstance(value := node.meta.get("val"), Tensor) and value.is_cpu):
            continue
        if side := noted_side(node):  # by `traced.py`, or by an earlier export
            is_on_gpu[node] = side is GPU
        elif node in held and not (is_strict or has_a_mark(value)):
            is_on_gpu[node] = side_of(held[node]) is GPU
        elif (
            has_a_mark(value) or node.op == "placeholder" or not (is_strict or node.all_input_nodes)
        ):
            is_on_gpu[node] = side_of(value) is GPU
        elif node.target is lift and is_strict:
            is_on_gpu[node] = False
        else:
            sources = node.all_input_nodes[: 1 if node.target is aten.copy_.default else None]
            is_on_gpu[node] = any(is_on_gpu.get(each, True) for each in sources)
        # A Python kernel chooses its own sides, and its parts must not inherit a note.
        if node.op == "call_function" and not side and not runs_program_code(node.target):
            changes_side = is_on_gpu[node] != any(map(is_on_gpu.get, node.all_input_nodes))
            is_a_move = changes_side or str(node.target).startswith("aten.to.")
            note_side(node, GPU if is_on_gpu[node] else HOST, is_a_move=is_a_move)
    for node, tensor in held.items():
        if user := next((each for each in node.users if each.target is lift), None):
            mark_side(tensor, noted_side(user) or HOST)
    return _finish_notes(program)


def _finish_notes(program: Any) -> Any:
    """Record which weights are on the emulated GPU, regenerate the code, and return the program."""
    for module in _modules_of(program):
        module.recompile()
    on_gpu = [node.name for node, tensor in _held_tensors(program) if side_of(tensor) is GPU]
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), _WEIGHTS_NOTE: on_gpu}
    return program


def _move(move: Any, program: Any, location: Any) -> Any:
    """Run `move_to_device_pass`, doing a move between the host and the emulated GPU ourselves.

    That changes the program in place: its tensors, and the sides recorded on its nodes.
    """
    named = location if isinstance(location, dict) else {"cpu": location, "cpu:0": location}
    goal: Any = {side: side_named(named.get(str(side), side)) for side in (HOST, GPU)}
    if None in goal.values() or not all(each.is_cpu for _, each in _held_tensors(program)):
        return move(program, location)

    def moved(tensor: Tensor) -> Tensor:
        """Return a tensor or parameter moved to where `location` sends it: host or emulated GPU."""
        data = tensor.to(goal[side_of(tensor)])
        return Parameter(data, tensor.requires_grad) if isinstance(tensor, Parameter) else data

    for held in (program.state_dict, program.constants):
        held.update({name: moved(each) for name, each in held.items() if isinstance(each, Tensor)})
    program._example_inputs = tree_map_only(Tensor, moved, program.example_inputs)
    # `to` copies nothing within one side, unless it has been decomposed.
    no_move_copies = goal[HOST] is goal[GPU] and program.dialect == "TRAINING"
    for node in (each for each in _nodes_of(program) if isinstance(each.target, OpOverload)):
        note_side(node, goal[noted_side(node) or HOST], is_a_move=is_noted_as_a_move(node))
        if no_move_copies and is_noted_as_a_move(node) and node.target is aten.clone.default:
            node.target = aten.alias.default
    return _finish_notes(program)


def _nodes_of(program: Any) -> Iterator[Node]:
    return (node for each in _modules_of(program) for node in each.graph.nodes)


def _modules_of(program: Any) -> Iterator[GraphModule]:
    return (each for each in program.graph_module.modules() if isinstance(each, GraphModule))


def _held_tensors(program: Any) -> Iterator[tuple[Node, Tensor]]:
    """Yield each weight and constant of an exported program, with its input node."""
    held = {**program.state_dict, **program.constants}
    inputs = (each for each in program.graph.nodes if each.op == "placeholder")
    for node, spec in zip(inputs, program.graph_signature.input_specs, strict=True):
        if isinstance(tensor := held.get(spec.target), Tensor):
            yield node, tensor


def _load(load: Any, *arguments: Any, **options: Any) -> Any:
    """Load an exported program, putting each weight and constant on the host or emulated GPU."""
    program = load(*arguments, **options)
    on_gpu = old_exports.custom_metadata_of(program.graph_module).get(_WEIGHTS_NOTE, ())
    for node, tensor in _held_tensors(program):
        mark_side(tensor, GPU if node.name in on_gpu else HOST)
    exported_regions.restore_autocasts(_nodes_of(program))
    return program


def _save(save: Any, ep: Any, *arguments: Any, **options: Any) -> Any:
    """Save an exported program, in which the host's autocast is called `cpu`, as torch expects."""
    if not isinstance(ep, torch.export.ExportedProgram):
        return save(ep, *arguments, **options)
    exported_regions.store_autocasts(_nodes_of(ep))
    try:
        return save(ep, *arguments, **options)
    finally:
        exported_regions.restore_autocasts(_nodes_of(ep))
