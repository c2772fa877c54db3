"""Hooks for calls. Each looks at the function about to be called, and returns what to call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._core.origin import is_torchs_or_ours
from placement._redirect import devices
from placement._redirect.cuda import float64, groups, tensor_types
from placement._redirect.hooks import attributes, libraries, methods
from placement._redirect.hooks.callee import redirected_modules
from placement._redirect.rewrite import files, functions, marks, sources
from placement._redirect.target import target

__tracebackhide__ = True

_MISSING = object()
_NAMED = (FunctionType, BuiltinMethodType, type, type(cache(abs)))


def method_caller(function: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    """Replace `operator.methodcaller`, so that methods such as `cuda` are redirected."""
    if name not in marks.METHODS:
        return function(name, *arguments, **options)
    return lambda owner: getattr(receiver(owner, name), name)(*arguments, **options)


def disable_torch_functions(function: Any) -> Any:
    """Replace `torch._C.DisableTorchFunction`, which must not hide an emulated GPU."""
    is_ours = is_torchs_or_ours(sys._getframe(1).f_code.co_filename)  # such as a graph's replay
    return function() if is_ours else target.hardware.disable_torch_functions()


def has_torch_function(ask: Any, /, *values: Any) -> Any:
    """Replace `has_torch_function` and its variants, to which an emulated GPU is no override."""
    return target.hardware.has_torch_function(ask, *values)


def _import_replacement(path: str) -> Any:
    """Return our function at a "module:name" path, which is relative to `_redirect`."""
    module, _, name = f"placement._redirect.{path}".partition(":")
    return getattr(import_module(module), name)


def _full_name(function: Any) -> tuple[Any, Any]:
    """Return a function's module and qualified name, its key in the table of wrappers."""
    name = getattr(function, "__qualname__", None)
    return functions.MODULE_OVERRIDES.get(name, function.__module__), name


def _full_name_at(path: str) -> tuple[Any, Any]:
    """Return the module and qualified name of the function at a "module:name" path.

    If the module is not loaded yet, or this torch lacks the function, the path is the name.
    """
    module, _, name = path.partition(":")
    is_there = hasattr(sys.modules.get(module), name.partition(".")[0])
    is_loaded = is_there and name not in functions.MODULE_OVERRIDES
    return _full_name(resolve_name(path)) if is_loaded else (module, name)


_TRACEABLE = tuple(
    (resolve_name(path), _import_replacement(ours)) for path, ours in functions.REPLACED.items()
)
_REPLACEMENTS = {id(original): ours for original, ours in _TRACEABLE}
_WRAPPERS = {
    _full_name_at(path): _import_replacement(ours) for path, ours in functions.WRAPPED.items()
}


def callee(function: Any) -> Any:
    """Return what to call for `function`: a stand-in, a wrapper that swaps devices, or itself."""
    if is_dynamo_compiling():
        for original, ours in _TRACEABLE:
            if function is original:
                return ours
        if function is getattr:
            return _get_attribute
        return (
            function
            if function is isinstance
            else partial(libraries.call_while_compiling, function)
        )
    kind = type(function)
    if (kind is FunctionType or kind is MethodType) and function.__module__ in redirected_modules:
        return function
    if not callable(function):
        return function
    return _replacement(function) or libraries.with_real_devices(function)


def prepare_call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Bind the arguments of a call, rewriting any source for `exec`, `eval` or `compile`.

    The program's own frame then makes the call, since these functions look at their caller's
    variables.
    """
    is_pythons = function is exec or function is eval or function is compile
    if is_pythons and not is_dynamo_compiling():
        return sources.prepare_call(sys._getframe(1), function, *arguments, **options)
    return partial(callee(function), *arguments, **options) if callable(function) else function


def _replacement(function: Any) -> Callable[..., Any] | None:
    """Return our stand-in for a function, method or class, or None if it needs none."""
    kind = type(function)
    if id(function) in _REPLACEMENTS:
        return _REPLACEMENTS[id(function)]  # type: ignore[no-any-return]
    if (
        kind in (MethodType, BuiltinMethodType)
        and getattr(function, "__name__", "") in marks.METHODS
    ):
        return methods.stand_in(function.__self__, function.__name__, function)
    if kind is MethodType:
        ours = _wrapper_for(function.__func__)
        return ours and partial(ours, function.__self__)
    if isinstance(function, type):
        if ours := _wrapper_for(function.__init__):  # type: ignore[misc]
            return partial(_construct, function, ours)
        return _wrapper_for(function) or tensor_types.constructor_for(function)
    return _wrapper_for(function)


def _wrapper_for(function: Any) -> Callable[..., Any] | None:
    """Return the stand-in from `functions.WRAPPED` with `function` bound first, or else None."""
    if function is getattr(torch.distributed, "new_group", _MISSING):  # a vendor may replace it
        return partial(groups.new_group, function)
    ours = isinstance(function, _NAMED) and _WRAPPERS.get(_full_name(function))
    return partial(ours, function) if ours else None


def _construct(kind: Any, initialize: Any, /, *arguments: Any, **options: Any) -> Any:
    """Create an instance of a class, with `initialize` in place of its `__init__`."""
    made = kind.__new__(kind)
    initialize(made, *arguments, **options)
    return made


def _get_attribute(owner: Any, name: Any, /, *default: Any) -> Any:
    """Replace `getattr`, so that attributes such as `is_cuda` give CUDA's answer."""
    return getattr(attributes.read_dynamic_attribute(owner, name), name, *default)


def _partial(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Replace `functools.partial`, redirecting the function or its device arguments."""
    ours = _replacement(function)
    if ours is None:
        arguments, options = libraries.translate_arguments(function, arguments, options)
    return partial(ours or function, *arguments, **options)


_REPLACEMENTS |= {
    id(getattr): _get_attribute,
    id(partial): _partial,
    id(isinstance): tensor_types.is_instance,
}


def receiver(owner: Any, name: str) -> Any:
    """Return an object whose method `name` is the redirected form of `owner`'s, for a call."""
    if is_dynamo_compiling():
        found = getattr(owner, name)
    elif (found := getattr(owner, name, _MISSING)) is _MISSING:
        return owner  # so that the program's own frame raises
    if name in marks.METHODS or name in marks.WIDENING:
        ours = methods.stand_in(owner, name, found)
    elif isinstance(owner, Tensor) and is_dynamo_compiling():  # such as `new_zeros`
        ours = partial(_call_tensor_method, owner, name)
    else:
        ours = callee(found)
    return attributes.AttributeHolder(name, found if ours is None else ours)


def _call_tensor_method(tensor: Tensor, name: str, /, *arguments: Any, **options: Any) -> Any:
    """Call a tensor's method, such as `new_zeros`, with the real device and a dtype that it has."""
    if "device" in options:
        options["device"] = devices.real_device(options["device"])
    if files.rewriting.marks_dtypes and name != "view":
        place = tensor.device if options.get("device") is None else torch.device(options["device"])
        arguments, options = float64.narrow_arguments(place, arguments, options)
    return getattr(tensor, name)(*arguments, **options)


def decorator(function: Any) -> Any:
    """Return our stand-in for a decorator such as `torch.compile`, or the decorator itself."""
    return function if is_dynamo_compiling() else _replacement(function) or function
