"""Passes the real device to torch and to the libraries that are not redirected."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.cuda import float64, moves, pinned
from placement._redirect.cuda.generators import DefaultGenerator
from placement._redirect.devices import DeviceClass, real_device, real_device_type
from placement._redirect.hooks.callee import library_of, uses_torch
from placement._redirect.report import notes
from placement._redirect.rewrite import files
from placement._redirect.rewrite.marks import DEVICE_PARAMETERS, KEYWORDS
from placement._redirect.target import target
from placement._redirect.tracing import untraced

__tracebackhide__ = True

_ABOUT_DTYPES = ("set_default_dtype", "promote_types", "can_cast", "frombuffer", "from_file")
_known_parameters: dict[object, tuple[list[str], set[str]]] = {}


def with_real_devices(function: Any) -> Any:
    """Return `function`, wrapped to turn CUDA arguments into real devices if it needs that.

    It does if it belongs to a library that is not redirected, and may take a device.
    """
    if not (module := library_of(function)):
        return function
    if module.partition(".")[0] in sys.stdlib_module_names:
        return function
    may_take_one = uses_torch(module) or not KEYWORDS.isdisjoint(_parameters(function, module)[1])
    return partial(_call_library, function, module) if may_take_one else function


def call_while_compiling(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call a function under `torch.compile`, with real devices if it is not redirected.

    The arguments are checked first, since Dynamo can inspect them more reliably than the function.
    """
    from placement._redirect.hooks.traced_callee import can_be_inspected

    has_a_keyword = any([name in KEYWORDS or name == "dtype" for name in options])  # noqa: C419
    may_name_one = has_a_keyword or _any_may_be_a_device(arguments)
    if may_name_one and can_be_inspected(function) and (module := library_of(function)):
        return _call_library(function, module, *arguments, **options)
    return function(*arguments, **options)


def _call_library(function: Any, module: str, /, *arguments: Any, **options: Any) -> Any:
    """Call an unredirected function, adapting its device, pinned-memory and dtype arguments."""
    arguments, options = _translate_for_module(function, module, arguments, options)
    is_pinned = options.get("pin_memory") is True and uses_torch(module)
    is_a_loader = module.startswith("torch.utils.data")  # which pins later, in `cuda/loaders.py`
    if is_pinned and not is_a_loader and not moves.has_streams():
        return pinned.pretend_pinned(function(*arguments, **{**options, "pin_memory": False}))
    if module.partition(".")[0] == "torch":
        if files.rewriting.marks_dtypes and _may_make_a_tensor(function, module):
            return float64.call(function, arguments, options)
        if isinstance(options.get("device"), (DeviceClass, str)) and not isinstance(function, type):
            return target.hardware.call(function, arguments, options)
    return function(*arguments, **options)


def _any_may_be_a_device(arguments: Any) -> bool:
    """Return True if any argument is a string, an integer, a device or a dtype."""
    return any([isinstance(each, (str, int, DeviceClass, torch.dtype)) for each in arguments])  # noqa: C419


def _parameters(function: Any, module: str) -> tuple[list[str], set[str]]:
    """Return the names of a function's positional parameters, and of all its parameters.

    They are cached by the function's name, so that the cache keeps no object alive.
    """
    key = module, getattr(function, "__qualname__", None), type(function)
    if type(function) is partial or key not in _known_parameters:
        try:
            every = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            every = []
        by_position = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
        _known_parameters[key] = by_position, {each.name for each in every}
    return _known_parameters[key]


def translate_arguments(function: Any, arguments: Any, options: Any) -> tuple[Any, Any]:
    """Return a call's arguments with real devices, if the function is not redirected."""
    if module := library_of(function):
        return _translate_for_module(function, module, arguments, options)
    return arguments, options


def _translate_for_module(
    function: Any, module: str, arguments: Any, options: Any
) -> tuple[Any, Any]:
    """Return the arguments for a function of the unredirected `module`, with real devices."""
    if is_dynamo_compiling() or (module == "torch" and type(function) is BuiltinFunctionType):
        if module != "torch" and not uses_torch(module):
            return arguments, options
        named = {name: _translate_argument(name, value, module) for name, value in options.items()}
        return arguments, named
    by_position, declared = _parameters(function, module)
    # `checkpoint(own_function, device="cuda")` only passes it on. `skip_init` uses it.
    passes_on = bool(arguments) and callable(arguments[0]) and not library_of(arguments[0])
    passes_on &= getattr(function, "__name__", "") != "skip_init"
    # A library's configuration keeps whatever it is given.
    keeps = isinstance(function, type) and not issubclass(function, torch.nn.Module)
    takes_any = not passes_on and not (keeps and module.partition(".")[0] != "torch")

    def value_for(name: str, value: Any) -> Any:
        """Return an argument adapted to the real device, if its name shows that it concerns one."""
        if name not in KEYWORDS:
            return value
        if name in declared and isinstance(value, str):
            return _translate_argument(name, value, module)
        is_meant = (name in declared or takes_any) and uses_torch(module)
        return _translate_argument(name, value, module) if is_meant else value

    first = [value_for(name, value) for name, value in zip(by_position, arguments, strict=False)]
    named = {name: value_for(name, value) for name, value in options.items()}
    return (*first, *arguments[len(first) :]), named


def _translate_argument(name: str, value: Any, module: str) -> Any:
    """Return an argument such as `device` or `device_map` with the real device in place of CUDA.

    `fused=True` becomes None if the device has no fused optimizers, as does a default `generator`.
    """
    if name in ("device_type", "pin_memory_device"):
        return (
            value
            if module in ("torch.library", "torch._library.custom_ops")
            else real_device_type(value)
        )
    if name == "device_map" and isinstance(value, dict):
        return {part: _translate_argument("device", place, module) for part, place in value.items()}
    if name in DEVICE_PARAMETERS:
        device = real_device(value)
        if module.partition(".")[0] == "torch" or not isinstance(device, DeviceClass):
            return device
        device = target.hardware.for_a_library(device)
        return _device_as_string(device, value) if isinstance(value, str) else device
    if name == "generator" and isinstance(value, DefaultGenerator):
        return None
    is_fused = name == "fused" and value is True and module.startswith("torch.optim")
    if is_fused and not _has_fused_optimizers():
        notes.change("the optimizer is not fused")
        return None
    return value


@untraced
def _device_as_string(device: torch.device, written: str) -> str:
    """Return the real device as a string, with an index only where one is needed.

    Libraries compare the string with a bare "mps" or "xpu".
    """
    return device.type if written == "cuda" and not device.index else str(device)


@untraced
def _has_fused_optimizers() -> bool:
    """Return True if the device has fused optimizers. torch's default does the same arithmetic."""
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    kind = target.backend.device_type
    return kind in _get_fused_kernels_supported_devices() and bool(
        torch._C._dispatch_has_kernel_for_dispatch_key(
            "aten::_fused_adam_", torch._C._dispatch_key_for_device(kind)
        )
    )


def _may_make_a_tensor(function: Any, module: str) -> bool:
    """Return True if this torch function or class may create a tensor with the given dtype."""
    if isinstance(function, type):
        return issubclass(function, torch.nn.Module)
    is_about_dtypes = getattr(function, "__name__", "") in _ABOUT_DTYPES
    return not is_about_dtypes and not module.startswith(("torch.amp", "torch.testing"))
