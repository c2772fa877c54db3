"""The CPU as an emulated GPU: one device, whose memory is the process's."""

from __future__ import annotations

import gc
import shutil
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from placement._core.imports import after_import
from placement._core.visibility import entries_of
from placement._redirect.hardware import Hardware
from placement._redirect.host import (
    autocast,
    callbacks,
    dlpack,
    exports,
    extensions,
    fast_paths,
    generators,
    gpu_features,
    gradients,
    half_precision,
    meshes,
    mode,
    proxies,
    saved_tensors,
    scripts,
    serialization,
    shard_draws,
    storages,
    subclasses,
)
from placement._redirect.host.sides import GPU, HOST, HOST_BY_INDEX, mark_side, side_named, side_of

if TYPE_CHECKING:
    from placement._core.device import Backend, Device

__tracebackhide__ = True


def hardware_for(device_type: str) -> Hardware:
    """Return the `Hardware` for a device type. For "cpu", this starts the emulation of a GPU."""
    return _start_emulation() if device_type == "cpu" else Hardware()


@cache
def _start_emulation() -> Cpu:
    """Patch torch, once, to tell host tensors from the emulated GPU's, and return the `Cpu`."""
    # In a notebook there may be tensors already, and all of them are the host's.
    for each in gc.get_objects():
        if issubclass(type(each), Tensor):
            mark_side(each, HOST)
    for part in (
        generators,
        autocast,
        gradients,
        saved_tensors,
        serialization,
        storages,
        subclasses,
        dlpack,
        meshes,
        shard_draws,
        scripts,
        exports,
        proxies,
        extensions,
        fast_paths,
        gpu_features,
        half_precision,
        mode,
    ):
        part.start()
    after_import("torch._dynamo", lambda _: import_module(f"{__package__}.graphs").start())
    return Cpu()


class Cpu(Hardware):
    """The behaviour of the CPU when it emulates a GPU, as the device `cpu:0`."""

    takes_device_ids = False
    is_emulated = True
    host_autocast_type = autocast.SPARE

    def on_backend_found(self) -> None:
        """Warn if the machine has an accelerator that torch cannot use."""
        from placement._select.chooser import global_chooser

        global_chooser.device(None)

    def enter_this_thread(self) -> None:
        """Enable, in this thread, the function mode that tells host tensors from GPU ones."""
        mode.enter_this_thread()

    def visible_devices(
        self, devices: list[Device], cpu: Device, listed: str | None
    ) -> list[Device]:
        """Return the CPU as the only device, or none if `CUDA_VISIBLE_DEVICES` hides all."""
        is_hidden = listed is not None and entries_of(listed)[0][:1] in ("", "-")
        return [] if is_hidden else [cpu]

    def module(self, backend: Backend) -> Any:
        """Return None, since the CPU has no counterpart of `torch.cuda`."""
        return None

    # Devices and tensors

    def new_device_object(self, device: torch.device) -> torch.device:
        """Return a new `cpu:0` device object, which stands for the emulated GPU."""
        return torch.device(GPU.type, GPU.index)

    def is_emulated_gpu(self, device: torch.device) -> bool:
        """Return True if this `cpu` device has the index 0, and so stands for the GPU."""
        return device.index == 0

    def as_intended(self, device: Any) -> Any:
        """Read the program's own "cpu:0" as the host, and "cpu:0:N" as "cuda:N"."""
        if isinstance(device, str):  # the program may have appended an index to the GPU's "cpu:0"
            if device.startswith("cpu:0:"):
                return f"cuda{device[5:]}"
            return HOST_BY_INDEX if device == "cpu:0" else device
        return HOST_BY_INDEX if device == GPU else device

    def for_a_library(self, device: torch.device) -> torch.device:
        """Return plain `cpu` for the emulated GPU, to pass to an unredirected library."""
        return HOST if device.type == "cpu" else device

    def device_of(self, tensor: Tensor) -> torch.device:
        """Return the tensor's device: `cpu:0` on the emulated GPU, and `cpu` on the host."""
        device = tensor.device
        if not is_dynamo_compiling():  # the mode is off inside a custom operator
            return side_of(tensor) if device == HOST else device
        from placement._redirect.host import traced

        return traced.side_of(tensor) if device.type == "cpu" else device

    def call(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Call a torch function that names a device, tracking its result in compiled code too."""
        if not is_dynamo_compiling():
            return function(*arguments, **options)
        from placement._redirect.host import traced

        return traced.call(function, arguments, options)  # older Dynamo ignores function modes

    def call_program_code(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Call the program's code from inside an operator, with host and GPU kept apart."""
        return callbacks.call_program_code(function, *arguments, **options)

    def prepare_next_functions(self, node: Any) -> None:
        """See that hooks on the host's nodes among `node.next_functions` get host gradients."""
        gradients.settle_next_nodes(node)

    def disable_torch_functions(self) -> Any:
        """Return a context that turns off all overrides of torch functions, but for our mode."""
        return mode.disable_all_but_our_mode()

    def has_torch_function(self, ask: Any, *values: Any) -> Any:
        """Ask whether torch functions are overridden for these values, apart from by our mode."""
        return mode.call_without_mode(ask, *values)

    def constructor_for(self, kind: Any) -> Callable[..., Any]:
        """Wrap a constructor such as `torch.FloatTensor` to mark its result as on the host."""
        return partial(subclasses.construct_on_the_host, kind)

    def is_loading_gpu_storage(self) -> bool:
        return serialization.is_loading_from_gpu()

    def finish_loading_script(self, module: Any, device: torch.device, pickles: bytes) -> None:
        """Mark a loaded script's tensors as on the host or the emulated GPU."""
        if side := side_named(device):
            scripts.mark_loaded(module, side, pickles)

    # Memory

    def allocated(self, device: Device) -> tuple[int, int]:
        """Return the process's resident memory, as both the allocated and the reserved bytes."""
        import psutil

        resident = psutil.Process().memory_info().rss
        return resident, resident

    def highest_peak(self, device: Device) -> int:
        """Return the process's peak resident memory, in bytes."""
        if sys.platform == "win32":
            import psutil

            return int(psutil.Process().memory_info().peak_wset)
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    # Random numbers

    def make_generator(self, kind: Any, device: torch.device) -> Any:
        """Return a new random generator for the emulated GPU, whatever the arguments."""
        return generators.GpuGenerator()

    def seed_all(self, seed: int) -> None:
        """Seed the emulated GPU's generator, and leave the host's alone."""
        generators.gpu_generator.manual_seed(seed)

    def initial_seed(self, backend: Backend) -> int:
        """Return the seed of the emulated GPU's generator, which is not the host's."""
        return generators.gpu_generator.initial_seed()

    def rng_state(self, device: Device) -> Any:
        """Return the state of the emulated GPU's generator, which is not the host's."""
        return generators.gpu_generator.get_state()

    def set_rng_state(self, device: Device, state: Tensor) -> None:
        """Restore the emulated GPU's generator, and leave the host's alone."""
        generators.gpu_generator.set_state(state)

    # Autocast and compilers

    def prepare_autocast(self, dtype: torch.dtype) -> None:
        """Make CPU autocast cast as CUDA's does, and compute in float32 if the dtype is slow."""
        autocast.prepare(dtype)

    def compile_options(
        self, backend: Backend, asked: dict[str, Any], is_own: bool
    ) -> dict[str, Any]:
        """Return the `torch.compile` options that avoid Inductor, or {} to keep it.

        A library's "reduce-overhead" is not compiled, and with no C++ compiler `aot_eager` is used.
        """
        if asked.get("mode") == "reduce-overhead" and not is_own:
            return {"disable": True}  # a library wants CUDA graphs, and would wait minutes for none
        has_a_compiler = any(map(shutil.which, ("g++", "c++", "clang++", "cl")))
        return {} if has_a_compiler else {"backend": "aot_eager"}
