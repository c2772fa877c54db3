"""The side of each node in a graph of `torch.compile`'s. Importing this loads the compiler.

A move or a factory marks its node, an input has the side of the real tensor, and any other node
follows its inputs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch.fx import Node

from placement._redirect.host.sides import HOST, side_of

__tracebackhide__ = True

IS_HOSTS = "_placement_is_hosts"  # in a node's notes, and for guards as a property of any tensor


def is_hosts(node: Node, root: Any) -> bool:
    """`root` is the outermost graph. The compiled code is guarded by each input that is asked."""
    waiting = [node]
    while waiting:  # not by recursion, since a graph can be thousands of nodes deep
        if IS_HOSTS not in (last := waiting[-1]).meta:
            sources = _sources(last, root)
            verdicts = [each.meta.get(IS_HOSTS) for each in sources]
            if False not in verdicts and None in verdicts:
                waiting.append(sources[verdicts.index(None)])
                continue
            last.meta[IS_HOSTS] = all(verdicts) if sources else _starts_on_the_host(last)
        waiting.pop()
    return bool(node.meta[IS_HOSTS])


def _sources(node: Node, root: Any) -> list[Node]:
    """Return the nodes whose sides decide this one's."""
    value = node.meta.get("example_value")
    is_lifted = node.op == "placeholder" and node.graph is not root  # as into a checkpoint
    inputs = list(root.nodes) if is_lifted else node.all_input_nodes
    inputs = [each for each in inputs if holds_tensors(each.meta.get("example_value"))]
    viewed = [each for each in inputs if _is_a_view(value, each.meta["example_value"])]
    return viewed[:1] if viewed or is_lifted else inputs


def holds_tensors(value: Any) -> bool:
    is_several = isinstance(value, (list, tuple))
    return any(map(holds_tensors, value)) if is_several else isinstance(value, Tensor)


def _is_a_view(value: Any, other: Any) -> bool:
    are_tensors = isinstance(value, Tensor) and isinstance(other, Tensor)
    return are_tensors and bool(vars(torch._C)["_is_alias_of"](value, other))


def _starts_on_the_host(node: Node) -> bool:
    if (argument := node.meta.get("grapharg")) is None:
        return node.op == "call_function"
    if not isinstance(argument.example, Tensor):
        return False
    if argument.source is not None:
        install_guard(AttrSource(argument.source, IS_HOSTS).make_guard(GuardBuilder.CONSTANT_MATCH))
    return side_of(argument.example) is HOST
