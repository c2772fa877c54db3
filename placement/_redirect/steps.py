"""Ends each step on a device that computes lazily. Its graph would otherwise grow for ever."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from placement._redirect.rewrite import names
from placement._redirect.target import target

__tracebackhide__ = True


def start_if_needed() -> None:
    if target.backend.has_steps:
        target.has_steps = True
        register_optimizer_step_post_hook(_end_step)
        names.publish(read=read, before_backward=before_backward)


def _end_step(*_: object) -> None:
    if not is_dynamo_compiling():
        target.has_gone_backward = False
        target.backend.mark_step()


def read(value: Any) -> Any:
    """A read computes what it needs, but keeps none of it for the next one."""
    if isinstance(value, Tensor) and not value.is_cpu:
        _end_step()
    return value


def before_backward(loss: Any) -> Any:
    """For a loop that accumulates gradients, or has no optimizer."""
    if isinstance(loss, Tensor) and not is_dynamo_compiling():
        if target.has_gone_backward:
            _end_step()
        target.has_gone_backward = True
    return loss
