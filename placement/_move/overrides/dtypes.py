"""Gives a module's tensors their dtypes back, after an own method that was not to cast them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from placement._core.torch_facts import have_equal_values
from placement._move.goal import Goal
from placement._move.parameters import give_data
from placement._walk.graph import registered_in


class DtypesBefore:
    """Made before the method runs. Its casts are left to work, since it may compute with them."""

    def __init__(self, module: Module, is_kept: Callable[[Tensor], bool]) -> None:
        self._saved = [
            (part, name, tensor.data, tensor.grad.data if _has_a_gradient(tensor) else None)
            for part in module.modules()
            for name, tensor in _tensors_of(part).items()
            if is_kept(tensor) and not torch.nn.parameter.is_lazy(tensor)
            if tensor.is_floating_point()
        ]

    def restore(self, goal: Goal) -> None:
        for part, name, old, old_grad in self._saved:
            new = _tensors_of(part).get(name)
            if new is None or (data := _in_its_old_dtype(old, new, goal)) is None:
                continue
            if name not in part._parameters:
                (part._buffers if name in part._buffers else vars(part))[name] = data
                continue
            grad, new.grad = new.grad, None
            if give_data(new, data) and grad is not None:
                kept = None if old_grad is None else _in_its_old_dtype(old_grad, grad, goal)
                grad = grad.to(data.dtype) if kept is None else kept
            new.grad = grad


def _tensors_of(module: Module) -> dict[str, Any]:
    plain = {name: each for name, each in vars(module).items() if issubclass(type(each), Tensor)}
    return plain | dict(registered_in(module))


def _has_a_gradient(tensor: Any) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _in_its_old_dtype(old: Tensor, new: Tensor, goal: Goal) -> Tensor | None:
    """Return None if there is no cast to undo. A mere cast is undone with no loss of digits."""
    if new.dtype is old.dtype or not new.is_floating_point():
        return None
    if new.dtype is (dtype := goal.on(new.device).uncast().dtype_for(old)):
        return None
    return (old if have_equal_values(old, new) else new.detach()).to(new.device, dtype)
