"""Calls the `to` and `_apply` methods that users wrote, and leaves torch as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import overrides
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from placement._errors import PlacementWarning, first_cause, warn_once
from placement._move.rollback import interrupts
from placement._move.rollback.failure import release_frames
from placement._move.transfer.copier import Copier
from placement._render import printable
from placement._torch import is_out_of_memory
from placement._walk.own_to import OwnTo, describe
from placement._walk.paths import Paths
from placement._walk.type_info import TYPES


class _Running(threading.local):
    def __init__(self) -> None:
        # The objects whose `to` we are inside, which may well be `return to_device(self, device)`.
        self.ids: frozenset[int] = frozenset()


running = _Running()


def own_to_of(thing: Any) -> OwnTo | None:
    """Wrappers such as accelerate's set a module's `to` on the instance."""
    if isinstance(thing, Module) and callable(method := vars(thing).get("to")):
        return describe(method, is_bound=True)
    return TYPES[type(thing)].own_to


def call_to(
    thing: Any,
    copier: Copier,
    mode: TorchFunctionMode | None,
    *,
    original: object = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """`original` is what `thing` is a copy of. The copy's parts may lead back to it."""
    own_to = own_to_of(thing)
    assert own_to and copier.device
    args, kwargs = own_to.arguments(thing, copier.device, dtype, copier.non_blocking)
    outer = running.ids
    try:
        running.ids = outer | {id(thing), id(thing if original is None else original)}
        to = thing.to if isinstance(thing, Module) else partial(type(thing).to, thing)
        method = partial(to, *args, **kwargs)
        return call(method, thing if original is None else original, copier, mode)
    finally:
        running.ids = outer


def call(
    method: Callable[[], Any], owner: object, copier: Copier, mode: TorchFunctionMode | None
) -> Any:
    """Ctrl-C can cut `method` short between a mode's entry and its exit, so we see to the exit."""
    modes, had_grad = overrides._get_current_function_mode_stack(), torch.is_grad_enabled()
    copier.current = owner
    interrupts.take()
    try:
        if mode:
            overrides._push_mode(mode)
        else:
            copier.wait()  # a mode would do so when it is needed
        result = interrupts.interruptible(method)
        modes = [each for each in overrides._get_current_function_mode_stack() if each is not mode]
    except BaseException as error:
        release_frames(error)  # first, since torch's suspended generators push modes as they end
        torch._C._set_grad_enabled(had_grad)
        raise
    finally:
        set_function_modes(modes)
    copier.current = None
    return result


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def excuse(error: Exception, thing: object, copier: Copier, paths: Paths) -> None:
    """For a `to` that torch would never have called: warn of `error`, unless it must go on up."""
    if is_out_of_memory(error) or isinstance(error, PlacementWarning):
        raise error
    copier.current = None
    kind = type(thing).__qualname__
    warn_once(
        ("own to", kind),
        printable(
            f"{paths.of(thing)}.to(device) failed with {first_cause(error)}. Module.to never calls "
            f"it, so the move went on without it. Let {kind}.to take a device alone, or call it "
            "yourself."
        ),
    )
