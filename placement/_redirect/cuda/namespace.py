"""What the program's own files get for `torch.cuda`. A name with no stand-in refuses calls."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch

from placement._redirect.cuda import amp, cards, generators, memory, streams
from placement._redirect.cuda.classes import stand_in
from placement._redirect.cuda.tensor_types import cuda_type
from placement._redirect.devices import names_cuda, spelled
from placement._redirect.target import target

__tracebackhide__ = True


def _nothing(*_: object, **__: object) -> None:
    pass


def _never(*_: object, **__: object) -> bool:
    return False


@contextmanager
def _no_range(*_: object, **__: object) -> Iterator[None]:
    yield


def _from(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_STAND_INS = {
    **_from(cards, "is_available device_count current_device set_device device device_of init"),
    **_from(cards, "is_initialized synchronize empty_cache is_bf16_supported get_device_name"),
    **_from(cards, "get_device_properties"),
    **_from(memory, "mem_get_info memory_allocated memory_reserved memory_stats memory_summary"),
    **_from(memory, "max_memory_allocated max_memory_reserved reset_peak_memory_stats"),
    **_from(generators, "manual_seed manual_seed_all seed_all initial_seed get_rng_state"),
    **_from(generators, "set_rng_state get_rng_state_all set_rng_state_all"),
    **_from(streams, "Stream Event stream set_stream current_stream default_stream"),
    "get_device_capability": cards.refuse_capability,
    "memory_cached": memory.memory_reserved,
    "max_memory_cached": memory.max_memory_reserved,
    "reset_max_memory_allocated": memory.reset_peak_memory_stats,
    "reset_max_memory_cached": memory.reset_peak_memory_stats,
    "seed": generators.seed_all,
    "StreamContext": streams.stream,
    "amp.autocast": amp.cuda_autocast,
    "amp.GradScaler": amp.CudaScaler,
    "amp.custom_fwd": amp.custom_fwd,
    "amp.custom_bwd": amp.custom_bwd,
    **dict.fromkeys(["is_current_stream_capturing", "is_tf32_supported"], _never),
    "amp.amp_definitely_not_available": _never,
    # These only tidy up, or speak to NVIDIA's profiler.
    **dict.fromkeys(["ipc_collect", "reset_accumulated_memory_stats"], _nothing),
    **dict.fromkeys(["profiler.start", "profiler.stop", "nvtx.mark"], _nothing),
    **{f"nvtx.range_{verb}": _nothing for verb in ("push", "pop", "start", "end")},
    **dict.fromkeys(["nvtx.range", "profiler.profile"], _no_range),
}
_REEXPORTED = ("memory", "random", "streams", "graphs", "autocast_mode", "grad_scaler", "common")


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        original = getattr(sys.modules[self.__name__], name)
        maker = getattr(original, "__module__", None) or "torch"
        is_patched = callable(original) and maker.partition(".")[0] not in ("torch", "functools")
        is_an_error = isinstance(original, type) and issubclass(original, BaseException)
        if is_patched or is_an_error or name.startswith("__"):
            return original  # such as a test's mock, or `typing.Any`
        if isinstance(original, ModuleType):
            is_cudas = original.__name__.startswith("torch.cuda.")
            return namespace(original.__name__) if is_cudas else original
        if name == "default_generators":
            target.refuse("torch.cuda.default_generators", 'Make a torch.Generator("cuda").')
        return _stand_in_for(f"{self.__name__}.{name}") if callable(original) else original

    def __dir__(self) -> list[str]:
        return dir(sys.modules[self.__name__])


@cache
def namespace(name: str) -> ModuleType:
    return _Namespace(name)


@cache
def _stand_in_for(path: str) -> Any:
    name = ".".join(part for part in path.split(".")[2:] if part not in _REEXPORTED)
    if name in _STAND_INS:
        return _STAND_INS[name]
    if name.endswith("Tensor") and hasattr(torch, name):
        return cuda_type(name)
    return stand_in(path, _the_vendors(name))


def _the_vendors(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        if "graph" in name.lower():
            target.refuse(
                f"A CUDA graph (torch.cuda.{name})",
                "Turn off the program's option for graphs, or call the captured code directly.",
            )
        function = getattr(target.vendors_module(), name, None)
        if function is None:
            target.refuse(f"torch.cuda.{name}", "Skip the call, or the option that leads to it.")
        bound = inspect.signature(function).bind(*arguments, **options)
        if "device" in bound.signature.parameters:
            bound.arguments["device"] = cards.card_for(bound.arguments.get("device")).torch_device
        return function(*bound.args, **bound.kwargs)

    return call


def imported(path: str) -> Any:
    found: Any = namespace("torch.cuda")
    for name in path.split(".")[2:]:
        found = getattr(found, name)
    return found


def import_all(path: str) -> None:
    """After `from path import *`."""
    variables, module = sys._getframe(1).f_globals, sys.modules[path]
    public = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    callables = (name for name in public if name != "default_generators")
    variables.update({name: imported(f"{path}.{name}") for name in callables})


def import_module(function: Any, name: str, package: str | None = None) -> Any:
    module = function(name, package)
    return namespace(name) if f"{name}.".startswith("torch.cuda.") else module


def get_device_module(function: Any, device: Any = None) -> Any:
    is_cuda = device is None or names_cuda(spelled(device))
    return namespace("torch.cuda") if is_cuda else function(device)
