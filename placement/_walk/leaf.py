"""The record that a walk keeps of each tensor, and how an optimizer's tensors get their roles."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter


class Role(IntEnum):
    """What a tensor is to its holder. Of the roles of a shared tensor, the highest counts."""

    LEFT = 0  # out of a move's reach: in a helper object, say
    OPTIMIZED = 1  # known only to an optimizer, so it moves with whatever owns it
    DATA = 2
    ATTRIBUTE = 3  # held by a module, however indirectly, but not registered
    STATE = 4  # an optimizer's
    COUNTER = 5  # never cast
    HOST_COUNTER = 6  # never cast, and belongs on the CPU
    BUFFER = 7
    TRAINED = 8  # must keep its identity, though it is not among a module's parameters
    WEIGHT = 9


class Leaf:
    """A registered tensor's `holder` is its module, and that of optimizer state its parameter."""

    __slots__ = ("holder", "name", "role", "tensor")

    def __init__(self, tensor: Tensor, role: Role, holder: Any = None, name: Any = None) -> None:
        self.tensor, self.role, self.holder, self.name = tensor, role, holder, name

    @property
    def is_registered(self) -> bool:
        return isinstance(self.holder, Module)

    @property
    def is_at_home(self) -> bool:
        return self.role is Role.HOST_COUNTER and self.tensor.is_cpu

    def meet_again(self, other: Leaf) -> None:
        roles = {self.role, other.role}
        if Role.LEFT in roles:
            return
        if other.role > self.role and (other.holder is not None or not self.is_registered):
            self.holder, self.name = other.holder, other.name
        if len(roles) > 1 and Role.OPTIMIZED in roles:
            roles.add(Role.TRAINED)
        self.role = max(roles)


def is_trainable(tensor: Tensor) -> bool:
    return tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, Parameter))


# torch keeps these on the CPU, unless the optimizer is fused or capturable.
_HOST_COUNTERS = ("step", "mu_product")


def is_optimizer_state_dict(mapping: Mapping[Any, Any]) -> bool:
    groups, state = mapping.get("param_groups"), mapping.get("state")
    return (
        isinstance(state, dict)
        and isinstance(groups, list)
        and all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups)
    )


def optimizer_tensors(groups: list[dict[str, Any]], state: Mapping[Any, Any]) -> Iterator[Leaf]:
    """Of an optimizer, or of its `state_dict()`, where numbers or names stand for parameters."""
    for group in groups:
        on_host = not (group.get("capturable") or group.get("fused"))
        counter = Role.HOST_COUNTER if on_host else Role.COUNTER
        for setting in group.values():  # a learning rate may be a tensor
            for value in setting if isinstance(setting, tuple) else (setting,):
                if isinstance(value, Tensor) and value.dim() == 0:
                    yield Leaf(value, counter)
        for key in group["params"]:
            if not isinstance(key, (Tensor, int, str)):
                continue
            named = list(_named_tensors(state.get(key)))
            parameter = key if isinstance(key, Tensor) else None
            if parameter is not None:
                yield Leaf(parameter, Role.OPTIMIZED)
            shaped_like = [value for _, value in named] if parameter is None else [parameter]
            is_scalar = not any(tensor.dim() for tensor in shaped_like)
            for name, value in named:
                role = Role.STATE if is_scalar or value.dim() else Role.COUNTER
                yield Leaf(value, counter if name in _HOST_COUNTERS else role, parameter, name)


def _named_tensors(state: object, name: object = None) -> Iterator[tuple[object, Tensor]]:
    """The tensors in one parameter's state, each with the nearest key above it."""
    if isinstance(state, Tensor):
        yield name, state
    elif isinstance(state, dict):
        for key, value in state.items():
            yield from _named_tensors(value, key)
    elif isinstance(state, (list, tuple, deque)):
        for value in state:
            yield from _named_tensors(value, name)
