"""Runs one placed constructor, and moves everything when the outermost one ends."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from placement._move.collect import Walk
from placement._move.copier import Copier, check_dtype
from placement._move.general import Move
from placement.manager import device_manager

# The attribute in which a placed class keeps its options.
OPTIONS = "__placement__"


class Options(NamedTuple):
    device_id: Any
    dtype: torch.dtype | None
    direct: bool
    skip_keys: frozenset[Any]


class _Construction:
    def __init__(self, own: Options, outer: _Construction | None, instance: object) -> None:
        self.own, self.instance = own, instance
        self.in_place = instance is not None
        self.stands_aside = False
        # With what it inherits from the constructions around it.
        self.options = own
        if outer:
            around, follows = outer.options, own.device_id is None
            self.options = Options(
                around.device_id if follows else own.device_id,
                own.dtype or around.dtype,
                own.direct or (follows and around.direct),
                own.skip_keys | around.skip_keys,
            )

    def walk(self, built: Any, skip_keys: Any = (), leave: Any = ()) -> Walk:
        return Walk(built, skip_keys, built=True, in_place=self.in_place, leave=leave)

    def move(self, built: Any, leave: set[int], *, cast_only: bool = False) -> Any:
        device_id, dtype, _, skip_keys = self.options
        copier = Copier(device_manager._target(device_id), dtype, False, cast_only)
        return Move(built, copier, skip_keys, built=True, in_place=self.in_place, leave=leave).run()


class _Open(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Construction] = []
        # Finished inner constructions, innermost first. One that was thrown away isn't kept alive.
        self.parts: list[tuple[_Construction, Callable[[], Any]]] = []


_open = _Open()


def construct(
    options: Options, function: Any, args: Any, kwargs: Any, instance: object = None
) -> Any:
    """Call a factory, or the bound `__init__` of `instance`, and place what it builds."""
    stack = _open.stack
    is_base_class = instance is not None and any(c.instance is instance for c in stack)
    ambient = torch.empty(0).device  # get_default_device misses `with torch.device` before 2.8
    if is_base_class or ambient.type == "meta":
        return function(*args, **kwargs)

    construction = _Construction(options, stack[-1] if stack else None, instance)
    build_on = ambient
    if (explicit := _device_argument(function, args, kwargs)) is not None:
        construction.stands_aside = True
        construction.options = construction.options._replace(device_id=explicit)
    else:
        target = device_manager._target(construction.options.device_id)  # fails before the work
        if construction.options.dtype:
            check_dtype(construction.options.dtype, target)
        build_on = target.device if construction.options.direct else torch.device("cpu")

    depth, earlier_parts = len(stack), len(_open.parts)
    try:
        stack.append(construction)
        with nullcontext() if build_on == ambient else build_on:
            result = function(*args, **kwargs)
    except BaseException:
        del _open.parts[earlier_parts:]
        raise
    finally:
        del stack[depth:]
        construction.instance = None
    built = result if instance is None else instance
    construction.stands_aside |= _has_only_empty_weights(built)
    if depth:
        return _end_part(construction, built)
    parts, _open.parts = _open.parts, []
    return _end_whole(construction, built, [(part, find()) for part, find in parts])


def _device_argument(function: Any, args: Any, kwargs: Any) -> object:
    if "device" in kwargs or not args:
        return kwargs.get("device")
    try:
        return inspect.signature(function).bind_partial(*args).arguments.get("device")
    except (TypeError, ValueError):  # the call itself will complain better
        return None


def _has_only_empty_weights(built: object) -> bool:
    # accelerate's init_empty_weights does this without changing the default device.
    return isinstance(built, Module) and {p.is_meta for p in built.parameters()} == {True}


def _end_part(part: _Construction, built: Any) -> Any:
    if (part.in_place or isinstance(built, Module)) and type(built).__weakrefoffset__:
        _open.parts.append((part, weakref.ref(built)))
        return built
    # Data moves by being copied, so its move cannot wait until it has been handed over.
    if not part.stands_aside and (part.in_place or part.own.device_id is not None):
        built = part.move(built, set())
        part.stands_aside = True
        _open.parts.append((part, lambda: built))
    elif not part.stands_aside and part.own.dtype:
        built = part.move(built, set(), cast_only=True)
    return built


def _end_whole(whole: _Construction, built: Any, parts: list[tuple[_Construction, Any]]) -> Any:
    leave: set[int] = set()
    unskipped = whole.walk(built, whole.options.skip_keys)
    skipped = whole.walk(built).objects.keys() - unskipped.objects.keys() if parts else set()
    with_whole = set() if whole.stands_aside else set(map(id, unskipped.modules))
    # A part with an id of its own may also have been handed in, or deep-copied.
    known = {id(built), *(id(thing) for _, thing in parts)}
    for module in () if whole.stands_aside else unskipped.modules:
        options = getattr(type(module), OPTIONS, None)
        if options and options.device_id is not None and id(module) not in known:
            parts.insert(0, (_Construction(options, whole, None), module))
    for part, thing in parts:
        has_id = part.own.device_id is not None
        has_options = part.own.dtype or part.own.skip_keys
        follows = id(thing) in skipped or (id(thing) in with_whole and not has_options)
        if thing is None or (follows and not has_id):
            continue
        around = {id(built)} - {id(thing)}  # a part may point back at the whole
        if not part.stands_aside:
            part.move(thing, leave | around)
        contents = part.walk(thing, leave=around)
        leave.update(contents.objects, contents.registered)
    return built if whole.stands_aside else whole.move(built, leave)
