"""Puts each gradient on its tensor's side (host or emulated GPU) as it reaches Python."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from placement._core.storages import keep_whole
from placement._redirect.host.copies import copy_to
from placement._redirect.host.sides import (
    HOST,
    MARK,
    has_a_mark,
    mark_new_tensors_as_host,
    mark_side,
    side_of,
    storage_of,
    this_thread,
)
from placement._redirect.patches import patch

__tracebackhide__ = True

_IS_SETTLED, _HOST_OUTPUTS = "_placement_is_settled", "_placement_hosts_results"
_IS_THE_HOSTS = "_placement_is_hosts"  # in a node's metadata
_HOST_INPUTS = "_placement_hosts_inputs"  # in a node's metadata: positions in `next_functions`


def read_grad(function: Any, arguments: Any, options: Any) -> Any:
    """Read `Tensor.grad`. The first read puts the gradient on its tensor's side, host or GPU."""
    gradient = function(arguments[0])
    storage = None if gradient is None else storage_of(gradient)
    if storage is not None and not hasattr(storage, _IS_SETTLED):
        vars(keep_whole(storage)).update({MARK: side_of(arguments[0]) is HOST, _IS_SETTLED: True})
    return gradient


def set_data(function: Any, arguments: Any, options: Any) -> Any:
    """Assign `Tensor.data`, but leave the gradient where it is: on the host or the emulated GPU."""
    if arguments[0].is_leaf:
        read_grad(lambda tensor: tensor.grad, arguments, options)
    return function(*arguments)


def autograd_grad(function: Any, arguments: Any, options: Any) -> Any:
    """Call `torch.autograd.grad`, and put each gradient on its input's side, host or GPU."""
    pairs = zip(arguments[1], function(*arguments, **options), strict=True)
    return tuple(_on_side_of(source, gradient) for source, gradient in pairs)


def _on_side_of(source: Any, gradient: Any) -> Any:
    """Return the gradient on the same side (host or emulated GPU) as `source`, if a tensor."""
    return _on_side(side_of(source), gradient) if isinstance(source, Tensor) else gradient


def _on_side(side: torch.device, gradient: Any) -> Any:
    """Return the gradient on the given side (host or emulated GPU).

    It is copied there, since autograd may give both sides the same tensor.
    """
    is_there = not isinstance(gradient, Tensor) or side_of(gradient) is side
    return gradient if is_there else copy_to(side, gradient)


def register_hook(function: Any, arguments: Any, options: Any) -> Any:
    """Register a hook whose gradients are on the tensor's side: the host or the emulated GPU."""
    tensor, hook = arguments[0], [*arguments, *options.values()][1]
    side = side_of(tensor)

    @wraps(hook)
    def call(gradient: Any) -> Any:
        """Call the program's hook with the gradient on its tensor's side, host or GPU."""
        given = gradient if is_dynamo_compiling() else _on_side(side, gradient)
        return given if (result := hook(given)) is None else result

    return function(tensor, call)


def note_host_nodes(result: Any, first: int) -> None:
    """Record that a call on the host made the autograd nodes from sequence number `first` on."""
    results = result if isinstance(result, (list, tuple)) else [result]
    nodes: list[Any] = [each.grad_fn for each in results if type(each) is Tensor]
    for node in nodes:
        is_new = node is not None and node.next_functions and node._sequence_nr() >= first
        if is_new and _IS_THE_HOSTS not in node.metadata:
            node.metadata[_IS_THE_HOSTS] = True
            nodes += [each for each, _ in node.next_functions]


def is_running_a_host_node() -> bool:
    """Return True if autograd is computing the gradients of a call that was made on the host."""
    node: Any = torch._C._current_autograd_node()
    return node is not None and _IS_THE_HOSTS in node.metadata


def note_a_move(node: Any, origin: torch.device) -> None:
    """Make a move's autograd node pass its gradients back to the source's side, host or GPU."""
    node.metadata[_HOST_INPUTS] = [0] if origin is HOST else []
    node.register_hook(partial(_copy_gradients_back, origin))


def _copy_gradients_back(side: torch.device, gradients: Any, _: Any) -> Any:
    """Copy the gradients of a move back to its source's side (host or emulated GPU).

    Without the copy, both sides would hold one tensor.
    """
    return tuple(each if each is None else copy_to(side, each) for each in gradients)


def read_grad_fn(function: Any, arguments: Any, options: Any) -> Any:
    """Read `Tensor.grad_fn`, and see that hooks on a host tensor's node get host gradients."""
    node = function(arguments[0])
    if node is not None and side_of(arguments[0]) is HOST:
        _settle_on_the_host(node, arguments[0].output_nr)
    return node


def settle_next_nodes(node: Any) -> None:
    """See that hooks on the host's nodes among `node.next_functions` get host gradients."""
    of_the_host = node.metadata.get(_HOST_INPUTS, ())
    for n, (each, position) in enumerate(node.next_functions):
        leaf = getattr(each, "variable", None)
        is_hosts = side_of(leaf) is HOST if isinstance(leaf, Tensor) else n in of_the_host
        if each is not None and is_hosts:
            _settle_on_the_host(each, position)


def _settle_on_the_host(node: Any, position: int) -> None:
    """Give an autograd node host gradients for one of its results, before any later hook."""
    if (_IS_SETTLED, position) in node.metadata:
        return
    node.metadata[_IS_SETTLED, position] = True
    node.register_prehook(partial(_move_to_the_host, [position]))
    # A custom function's gradients are made by Python, and `copy_` may have read from the GPU.
    if not isinstance(node, BackwardCFunction) and "::Copy" not in node.name():
        node.metadata.setdefault(_HOST_INPUTS, range(len(node.next_functions)))
        node.register_hook(_mark_new_gradients_as_host)


def _move_to_the_host(positions: Any, gradients: Any) -> Any:
    """Return the gradients, with those at the given positions on the host."""
    return tuple(
        _on_side(HOST, each) if n in positions else each for n, each in enumerate(gradients)
    )


def _mark_new_gradients_as_host(gradients: Any, _: Any) -> None:
    for each in gradients:
        if each is not None and not has_a_mark(each):
            mark_side(each, HOST)


def start() -> None:
    """Patch custom autograd functions, so that `backward` gets host gradients for host outputs."""
    original = vars(Function)["apply"]  # a class method, in Python or in C

    @wraps(Function.apply)
    def apply(kind: Any, /, *arguments: Any, **options: Any) -> Any:
        """Call `Function.apply`, and record which of its tensors are on the host."""
        result = original.__get__(None, kind)(*arguments, **options)
        if not is_dynamo_compiling():
            if this_thread.is_in_a_host_call:  # as from a subclass of torch's, with our mode off
                mark_new_tensors_as_host(result)
            _record_host_tensors(arguments, result if isinstance(result, tuple) else (result,))
        return result

    setattr(Function, "apply", classmethod(apply))  # noqa: B010 (it is a method to mypy)
    patch(BackwardCFunction, "apply", _run_custom_backward)


def _record_host_tensors(arguments: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    """Record, on a custom function's autograd node, which inputs and outputs are on the host."""
    with torch._C.DisableTorchFunction():
        tensors = (each for each in arguments if isinstance(each, Tensor))
        inputs = [n for n, each in enumerate(tensors) if each.grad_fn and side_of(each) is HOST]
        for each in results:
            if type(each) is Tensor and isinstance(node := each.grad_fn, BackwardCFunction):
                if inputs:
                    node.metadata[_HOST_INPUTS] = inputs
                if side_of(each) is HOST:
                    vars(node).setdefault(_HOST_OUTPUTS, []).append(each.output_nr)


def _run_custom_backward(backward: Any, node: Any, *gradients: Any) -> Any:
    """Run a custom function's `backward`, with host gradients for its host outputs."""
    return backward(node, *_move_to_the_host(vars(node).get(_HOST_OUTPUTS, ()), gradients))
