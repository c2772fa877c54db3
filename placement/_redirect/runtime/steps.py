"""Ends each step on a device that computes lazily. Its graph would otherwise grow for ever."""

from __future__ import annotations

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from placement._redirect import names
from placement._redirect.runtime.target import target

__tracebackhide__ = True


class _Clock:
    is_needed = False
    has_gone_backward = False  # since the last mark


clock = _Clock()


def start_if_needed() -> None:
    if target.backend.has_steps:
        clock.is_needed = True
        register_optimizer_step_post_hook(_end_step)
        names.publish(is_lazy=True, before_read=before_read, before_backward=before_backward)


def _end_step(*_: object) -> None:
    if not is_dynamo_compiling():
        clock.has_gone_backward = False
        target.backend.mark_step()


def before_read() -> None:
    """A read computes what it needs, but keeps none of it for the next one."""
    _end_step()


def before_backward() -> None:
    """For a loop that accumulates gradients, or has no optimizer."""
    if not is_dynamo_compiling():
        if clock.has_gone_backward:
            _end_step()
        clock.has_gone_backward = True
