"""Looks at what a marked call is about to call, and gives back what to call in its place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._redirect import devices
from placement._redirect.hooks import attributes, libraries, methods
from placement._redirect.rewrite import functions, marks, sources

__tracebackhide__ = True

_MISSING = object()
_NAMED = (FunctionType, BuiltinMethodType, type, type(cache(abs)))


def method_caller(function: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if name not in marks.METHODS:
        return function(name, *arguments, **options)
    return lambda owner: method(owner, name, *arguments, **options)()


def _ours(path: str) -> Any:
    module, _, name = f"placement._redirect.{path}".partition(":")
    return getattr(import_module(module), name)


def _full_name(function: Any) -> tuple[Any, Any]:
    return function.__module__, getattr(function, "__qualname__", None)


def _name_at(path: str) -> tuple[Any, Any]:
    """A module that torch has not loaded is not loaded for this. The path is then the name."""
    module, _, name = path.partition(":")
    return _full_name(resolve_name(path)) if module in sys.modules else (module, name)


_TRACEABLE = tuple((resolve_name(path), _ours(ours)) for path, ours in functions.REPLACED.items())
_IN_PLACE_OF = {id(original): ours for original, ours in _TRACEABLE}
_AROUND = {_name_at(path): _ours(ours) for path, ours in functions.WRAPPED.items()}


def call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    if is_dynamo_compiling():
        for original, ours in _TRACEABLE:
            if function is original:
                return partial(ours, *arguments, **options)
    elif not callable(function):
        return function
    elif function is exec or function is eval or function is compile:
        return sources.prepared(sys._getframe(1), function, *arguments, **options)
    elif ours := _replacement(function):
        return partial(ours, *arguments, **options)
    if function is getattr and len(arguments) > 1:
        return partial(getattr, attributes.seen_by_name(*arguments[:2]), *arguments[1:], **options)
    if function is partial and arguments:
        return _partial(arguments[0], arguments[1:], options)
    return libraries.prepared(function, arguments, options)


def _replacement(function: Any) -> Callable[..., Any] | None:
    kind = type(function)
    if id(function) in _IN_PLACE_OF:
        return partial(_IN_PLACE_OF[id(function)])
    if (
        kind in (MethodType, BuiltinMethodType)
        and getattr(function, "__name__", "") in marks.METHODS
    ):
        return methods.stand_in(function.__self__, function.__name__, function)
    if kind is MethodType:
        ours = _around(function.__func__)
        return ours and partial(ours, function.__self__)
    if isinstance(function, type) and (ours := _around(function.__init__)):  # type: ignore[misc]
        return partial(_construct, function, ours)
    return _around(function)


def _around(function: Any) -> Callable[..., Any] | None:
    ours = isinstance(function, _NAMED) and _AROUND.get(_full_name(function))
    return partial(ours, function) if ours else None


def _construct(kind: Any, initialize: Any, /, *arguments: Any, **options: Any) -> Any:
    made = kind.__new__(kind)
    initialize(made, *arguments, **options)
    return made


def _partial(function: Any, arguments: Any, options: dict[str, Any]) -> Callable[[], Any]:
    ours = None if is_dynamo_compiling() else _replacement(function)
    if ours is None:
        arguments, options = libraries.translated(function, arguments, options)
    return partial(partial, ours or function, *arguments, **options)


def method(owner: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if is_dynamo_compiling():
        found = getattr(owner, name)
    elif (found := getattr(owner, name, _MISSING)) is _MISSING:
        return partial(getattr, owner, name)  # so that the program's own frame raises
    elif not callable(found):
        return found
    if name not in marks.METHODS:  # such as `new_zeros`
        if isinstance(owner, Tensor) and is_dynamo_compiling() and "device" in options:
            return partial(
                found, *arguments, **{**options, "device": devices.real(options["device"])}
            )
        return call(found, *arguments, **options)
    ours = methods.stand_in(owner, name, found)
    return partial(found if ours is None else ours, *arguments, **options)


def decorator(function: Any) -> Any:
    return function if is_dynamo_compiling() else _replacement(function) or function
