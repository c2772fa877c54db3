"""The modules that redirected code gets for `torch.cuda` and `torch.accelerator`.

A name with no stand-in goes to the vendor's function. Where the vendor has none, a query gets a
default answer, and anything else is refused unless torch can do it with no card.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import cache
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from placement._redirect.cuda import amp, cards, generators, graphs, memory, streams, versions
from placement._redirect.cuda.classes import stand_in
from placement._redirect.cuda.tensor_types import cuda_type, sparse_cuda_type
from placement._redirect.devices import as_cuda_device, names_cuda
from placement._redirect.report import notes
from placement._redirect.rewrite import marks
from placement._redirect.target import target
from placement._stand_ins.graphs.capturing import is_capturing

__tracebackhide__ = True


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _return_false(*_: object, **__: object) -> bool:
    return False


def _return_true(*_: object, **__: object) -> bool:
    return True


@contextmanager
def _null_context(*_: object, **__: object) -> Iterator[None]:
    """Do nothing around a block, in place of an NVTX range or the CUDA profiler."""
    yield


def _cudart() -> Any:
    """Replace `torch.cuda.cudart`, whose profiling and pinning only report success, as 0."""
    names = ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister")
    return SimpleNamespace(**dict.fromkeys(names, lambda *_: 0))


def _make_graphed_callables(*arguments: Any, **options: Any) -> Any:
    """Run `torch.cuda.make_graphed_callables` with our stand-ins for CUDA's graphs and streams."""
    return graphs.make_graphed_callables(namespace("torch.cuda"), *arguments, **options)


def _attributes_of(module: ModuleType, names: str) -> dict[str, Any]:
    """Return a dict of the module's attributes with these space-separated names."""
    return {name: getattr(module, name) for name in names.split()}


_STAND_INS = {
    **_attributes_of(
        cards, "is_available device_count current_device set_device device device_of init"
    ),
    **_attributes_of(
        cards, "is_initialized synchronize empty_cache is_bf16_supported get_device_name"
    ),
    **_attributes_of(cards, "get_device_properties get_device_capability get_arch_list"),
    **_attributes_of(
        memory, "mem_get_info memory_allocated memory_reserved memory_stats memory_summary"
    ),
    **_attributes_of(memory, "max_memory_allocated max_memory_reserved reset_peak_memory_stats"),
    **_attributes_of(
        memory, "memory_stats_as_nested_dict device_memory_used set_per_process_memory_fraction"
    ),
    **_attributes_of(generators, "manual_seed manual_seed_all seed_all initial_seed get_rng_state"),
    **_attributes_of(generators, "set_rng_state get_rng_state_all set_rng_state_all"),
    **_attributes_of(streams, "Stream Event stream set_stream current_stream default_stream"),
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
    "nccl.version": versions.nccl_version,
    "cudart": _cudart,
    "_lazy_init": cards.init,
    "_lazy_call": lambda function, **_: function(),
    "_get_device_index": cards.get_device_index,
    "_device_count_nvml": cards.device_count,
    **dict.fromkeys(["nccl.is_available", "_is_compiled"], _return_true),
    "is_current_stream_capturing": is_capturing,
    "make_graphed_callables": _make_graphed_callables,
    "is_tf32_supported": _return_false,
    **dict.fromkeys(["amp.amp_definitely_not_available", "_is_in_bad_fork"], _return_false),
    # These only tidy up, or speak to NVIDIA's profiler.
    **dict.fromkeys(["ipc_collect", "reset_accumulated_memory_stats", "check_error"], _do_nothing),
    **dict.fromkeys(["profiler.start", "profiler.stop", "nvtx.mark"], _do_nothing),
    **{f"nvtx.range_{verb}": _do_nothing for verb in ("push", "pop", "start", "end")},
    **dict.fromkeys(["nvtx.range", "profiler.profile"], _null_context),
}
# For queries and tuning, where the vendor has no such function.
_DEFAULT_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(["utilization", "memory_usage", "temperature", "power_draw", "clock_rate"], 0),
    **dict.fromkeys(["list_gpu_processes", "get_gencode_flags"], ""),
    **dict.fromkeys(["can_device_access_peer", "tunable.is_enabled"], False),
    **dict.fromkeys(["host_memory_stats", "host_memory_stats_as_nested_dict"], {}),
    **dict.fromkeys(["set_sync_debug_mode", "_sleep"]),
    **dict.fromkeys(["_record_memory_history", "_dump_snapshot", "_set_allocator_settings"]),
    **dict.fromkeys(["reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"]),
    **dict.fromkeys(["caching_allocator_enable", "tunable.enable", "tunable.tuning_enable"]),
    "get_per_process_memory_fraction": 1.0,
    "get_sync_debug_mode": 0,
    "get_allocator_backend": "native",
    "memory_snapshot": [],
    "_snapshot": {"segments": [], "device_traces": []},
}
_ACCELERATOR_STAND_INS = {
    "current_accelerator": cards.current_accelerator,
    **dict.fromkeys(["current_device_index", "current_device_idx"], cards.current_device),
    **dict.fromkeys(["set_device_index", "set_device_idx"], cards.set_device),
    "device_index": cards.device,
    "get_memory_info": memory.mem_get_info,
    "get_device_capability": cards.describe_dtypes,
    "empty_host_cache": _do_nothing,
}
_DRIVER_STAND_INS: dict[str, Callable[..., Any]] = {
    "_cuda_getDevice": cards.current_device,
    "_cuda_getDeviceCount": cards.device_count,
    "_cuda_getCompiledVersion": versions.compiled_version,
    "_cuda_setDevice": cards.set_device,
    "_cuda_synchronize": cards.synchronize,
    "_cuda_isCurrentStreamCapturing": is_capturing,
    **dict.fromkeys(["_cuda_clearCublasWorkspaces", "_cuda_emptyCache"], _do_nothing),
}
_REEXPORTED = (
    *("memory", "random", "streams", "graphs", "_utils"),
    *("autocast_mode", "grad_scaler", "common"),
)


class _Namespace(ModuleType):
    """A proxy for `torch.cuda`, `torch.accelerator` or a submodule, which gives out stand-ins."""

    def __getattr__(self, name: str) -> Any:
        """Return the stand-in for the real module's attribute, or the original if it needs none."""
        original = getattr(sys.modules[self.__name__], name)
        maker = getattr(original, "__module__", None) or "torch"
        is_patched = callable(original) and maker.partition(".")[0] not in ("torch", "functools")
        is_an_error = isinstance(original, type) and issubclass(original, BaseException)
        if is_patched or is_an_error or name.startswith("__"):
            return original  # such as a test's mock, or `typing.Any`
        if isinstance(original, ModuleType):
            is_cudas = original.__name__.startswith(marks.REPLACED_MODULES)
            return namespace(original.__name__) if is_cudas else original
        if name == "default_generators":
            return generators.default_generators()
        return _stand_in_for(f"{self.__name__}.{name}") if callable(original) else original

    def __dir__(self) -> list[str]:
        return dir(sys.modules[self.__name__])


@cache
def namespace(name: str) -> ModuleType:
    """Return a proxy of a module such as `torch.cuda`, whose functions act on the real device."""
    return _Namespace(name)


@cache
def _stand_in_for(path: str) -> Any:
    """Return the stand-in for the function or class at a path such as "torch.cuda.Stream"."""
    name = ".".join(part for part in path.split(".")[2:] if part not in _REEXPORTED)
    if path.startswith("torch.accelerator.") and name in _ACCELERATOR_STAND_INS:
        return _ACCELERATOR_STAND_INS[name]
    if name in _STAND_INS:
        return _STAND_INS[name]
    if name in graphs.NAMES:
        return graphs.graph_stand_in(name)
    if name.endswith("Tensor") and hasattr(torch, name):
        return cuda_type(name)
    if name.startswith("sparse.") and name.endswith("Tensor"):
        return sparse_cuda_type(name.removeprefix("sparse."))
    return stand_in(path, _forward_to_the_vendor(name, path))


def _forward_to_the_vendor(name: str, path: str) -> Callable[..., Any]:
    """Return a function that forwards `torch.cuda.<name>`, found at `path`, to the vendor."""

    def call(*arguments: Any, **options: Any) -> Any:
        """Call the vendor's function. If there is none, give a default answer or torch's own."""
        function = getattr(target.vendors_module(), name, None)
        if function is None and name in _DEFAULT_ANSWERS:
            answer = _DEFAULT_ANSWERS[name]
            notes.change(f"torch.cuda.{name} {'does nothing' if answer is None else 'is made up'}")
            return copy(answer)
        if function is None:
            return _call_without_a_card(path, *arguments, **options)
        bound = inspect.signature(function).bind(*arguments, **options)
        if "device" in bound.signature.parameters:
            bound.arguments["device"] = cards.card_for(bound.arguments.get("device")).torch_device
        return function(*bound.args, **bound.kwargs)

    return call


def _call_without_a_card(path: str, /, *arguments: Any, **options: Any) -> Any:
    """Call torch's own function, as plain `python` does, and refuse it if it needs a real card."""
    if not torch.cuda.is_available():  # or it would act on a card that the program does not use
        with suppress(Exception):
            return resolve_name(path)(*arguments, **options)
    return target.refuse(path, "Skip the call, or the option that leads to it.")


def driver_stand_in(name: str) -> Callable[..., Any]:
    """Return the stand-in for a `torch._C._cuda_*` function.

    An unsupported one raises only when called, since libraries look these up as they are imported.
    """

    def refuse(*_: object, **__: object) -> None:
        """Raise the error that this function exists only on CUDA."""
        target.refuse(f"torch._C.{name}", "Skip the call, or the option that leads to it.")

    return _DRIVER_STAND_INS.get(name, refuse)


def import_stand_in(path: str) -> Any:
    """Return the stand-in for what an import of this path, such as "torch.cuda.amp", binds."""
    _, first, *rest = path.split(".")
    found: Any = namespace(f"torch.{first}")
    for name in rest:
        found = getattr(found, name)
    return found


def import_all(path: str) -> None:
    """Rebind the caller's globals to stand-ins, after `from <path> import *`."""
    variables, module = sys._getframe(1).f_globals, sys.modules[path]
    public = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    callables = (name for name in public if name != "default_generators")
    variables.update({name: import_stand_in(f"{path}.{name}") for name in callables})


def import_module(function: Any, name: str, package: str | None = None) -> Any:
    """Call `importlib.import_module`, returning our proxy for `torch.cuda` and the like."""
    module = function(name, package)
    return namespace(name) if f"{name}.".startswith(marks.REPLACED_MODULES) else module


def get_device_module(function: Any, device: Any = None) -> Any:
    """Call `torch.get_device_module`, returning our proxy of `torch.cuda` for a CUDA device."""
    is_cuda = device is None or names_cuda(as_cuda_device(device))
    return namespace("torch.cuda") if is_cuda else function(device)


def get_available_device_type(function: Any) -> Any:
    """Replace torch's private question for the type of the accelerator, which libraries ask."""
    return "cuda" if cards.is_available() else None
