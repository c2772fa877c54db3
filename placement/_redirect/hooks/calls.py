"""Looks at what a marked call is about to call, and gives back what to call in its place."""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.spawn import spawn, start_processes
from torch.nn.attention import sdpa_kernel

from placement._redirect import devices
from placement._redirect.cuda import (
    amp,
    attention,
    checkpoints,
    compilers,
    generators,
    groups,
    namespace,
    parallel,
    scripts,
    tensor_types,
)
from placement._redirect.hooks import attributes, libraries, methods
from placement._redirect.rewrite import marks, sources

__tracebackhide__ = True

_MISSING = object()
_NAMED = (FunctionType, BuiltinMethodType, type, type(cache(abs)))


def _set_default_device(function: Any, device: Any) -> None:
    function(devices.as_default(device))


def _method_caller(function: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if name not in marks.METHODS:
        return function(name, *arguments, **options)
    return lambda owner: method(owner, name, *arguments, **options)()


# Compiled code may call these. Ours takes the place of each.
_TRACEABLE: tuple[tuple[Any, Any], ...] = (
    (torch.device, devices.make_device),
    (torch.autocast, amp.autocast),
    (sdpa_kernel, partial(attention.sdpa_kernel, sdpa_kernel)),
    (torch.is_autocast_enabled, amp.is_autocast_enabled),
    (torch.get_autocast_dtype, amp.get_autocast_dtype),
    (torch.get_autocast_gpu_dtype, amp.get_autocast_dtype),
)
# Ours is given the function that was called, which torch or the program may have wrapped since.
_WRAPPED: list[tuple[Any, Any]] = [
    (torch.set_autocast_enabled, amp.set_autocast_enabled),
    (torch.autocast.__init__, amp.init_autocast),
    (GradScaler.__init__, amp.init_scaler),
    (torch.Generator, generators.make_generator),
    (torch.manual_seed, generators.seed_everything),
    (torch.random.fork_rng, generators.fork_rng),
    (torch.set_default_device, _set_default_device),
    (torch.set_default_tensor_type, tensor_types.set_default_tensor_type),
    (torch.get_device_module, namespace.get_device_module),
    (importlib.import_module, namespace.import_module),
    (torch.load, checkpoints.load),
    (torch.jit.load, checkpoints.load_script),
    (torch.jit.script, scripts.script),
    (torch.compile, compilers.compile_for_the_vendor),
    (nn.Module.compile, compilers.compile_for_the_vendor),
    (nn.DataParallel.__init__, parallel.init_data_parallel),
    (nn.parallel.data_parallel, parallel.data_parallel),
    (nn.parallel.DistributedDataParallel.__init__, parallel.init_distributed),
    (torch.backends.cuda.sdp_kernel, attention.sdp_kernel),
    (torch.backends.cuda.enable_math_sdp, attention.enable_math_sdp),
    (operator.methodcaller, _method_caller),
    (spawn, groups.launch),
    (start_processes, groups.launch),
]
if dist.is_available():
    _WRAPPED += [
        (dist.init_process_group, groups.init_process_group),
        (dist.new_group, groups.new_group),
        (dist.get_backend, groups.get_backend),
        (dist.is_nccl_available, groups.is_nccl_available),
        (dist.is_backend_available, groups.is_backend_available),
        (dist.barrier, groups.barrier),
    ]


def _full_name(function: Any) -> tuple[Any, Any]:
    return function.__module__, getattr(function, "__qualname__", None)


_IN_PLACE_OF = {id(original): ours for original, ours in _TRACEABLE}
_AROUND = {_full_name(original): ours for original, ours in _WRAPPED}
_AROUND |= {("torch.utils.cpp_extension", name): compilers.build for name in compilers.BUILDERS}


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
