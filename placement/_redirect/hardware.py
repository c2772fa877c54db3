"""The operations that differ between a real accelerator and the CPU when it emulates a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from placement._core.visibility import visible_indices

if TYPE_CHECKING:
    from placement._core.device import Backend, Device

__tracebackhide__ = True


class Hardware:
    """The behaviour of a real accelerator. `host.cpu.Cpu` overrides it for the CPU."""

    takes_device_ids = True  # torch accepts this device's indices, as in `device_ids=`
    is_emulated = False  # True for the CPU, which stands for every CUDA index
    host_autocast_type = "cpu"  # the device type under which torch keeps the host's autocast

    def on_backend_found(self) -> None:
        """Do any set-up that has to wait until the backend is known."""

    def enter_this_thread(self) -> None:
        """Prepare the calling thread, before its first use of the device."""

    def visible_devices(
        self, devices: list[Device], cpu: Device, listed: str | None
    ) -> list[Device]:
        """Return the devices that the program sees. `listed` is `CUDA_VISIBLE_DEVICES`."""
        return [devices[index] for index in visible_indices(listed, len(devices))]

    def module(self, backend: Backend) -> Any:
        """Return the vendor's counterpart of `torch.cuda`, if there is one."""
        return backend.module

    # Devices and tensors

    def new_device_object(self, device: torch.device) -> torch.device:
        """Return a new `torch.device` object by which torch is to know this device."""
        return torch.device(str(device))

    def is_emulated_gpu(self, device: torch.device) -> bool:
        """Return True if this device, whose type is `cpu`, stands for the GPU."""
        return False

    def as_intended(self, device: Any) -> Any:
        """Return the device or string unchanged. On the CPU, an override interprets "cpu:0"."""
        return device

    def for_a_library(self, device: torch.device) -> torch.device:
        """Return the device in the form to pass to a library that is not redirected."""
        return device

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        return tensor.device

    def call(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Call a torch function whose `device` argument is already the real device."""
        return function(*arguments, **options)

    def call_program_code(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Call the program's own code from inside a torch operator."""
        return function(*arguments, **options)

    def prepare_next_functions(self, node: Any) -> None:
        """Do nothing. On the CPU, an override prepares `node.next_functions` for hooks."""

    def disable_torch_functions(self) -> Any:
        """Return the context that the program gets for `torch._C.DisableTorchFunction()`."""
        return torch._C.DisableTorchFunction()

    def has_torch_function(self, ask: Any, *values: Any) -> Any:
        """Call `ask`, which is `torch.overrides.has_torch_function` or a variant of it."""
        return ask(*values)

    def constructor_for(self, kind: Any) -> Callable[..., Any]:
        """Return what to call for a constructor such as `torch.FloatTensor`."""
        return kind  # type: ignore[no-any-return]

    def is_loading_gpu_storage(self) -> bool:
        """Return True if `torch.load` is restoring a `cpu` storage of the emulated GPU."""
        return False

    def finish_loading_script(self, module: Any, device: torch.device, pickles: bytes) -> None:
        """Do nothing. On the CPU, an override marks loaded tensors as the host's or the GPU's.

        `pickles` are those of the TorchScript archive, or empty if `torch.jit.load` was given a
        device.
        """

    # Memory

    def allocated(self, device: Device) -> tuple[int, int] | None:
        """Return the allocated and reserved bytes, or None if the device does not count them."""
        return device.allocated()

    def highest_peak(self, device: Device) -> int:
        """Return the device's peak memory use in bytes, or 0 if it is unknown."""
        return device.peak_memory() or 0

    # Random numbers

    def make_generator(self, kind: Any, device: torch.device) -> Any:
        """Return a new random generator on the device. `kind` is `torch.Generator`."""
        return kind(device)

    def seed_all(self, seed: int) -> None:
        """Seed the generator of every device."""
        from placement._select.chooser import global_chooser

        global_chooser.seed_devices(seed)

    def initial_seed(self, backend: Backend) -> int:
        seed = backend.call("initial_seed")
        return torch.initial_seed() if seed is None else int(seed)

    def rng_state(self, device: Device) -> Any:
        return device.rng_state()

    def set_rng_state(self, device: Device, state: torch.Tensor) -> None:
        is_a_number = isinstance(device.rng_state(), int)
        device.set_rng_state(int.from_bytes(state.tolist(), "little") if is_a_number else state)

    # Autocast and compilers

    def prepare_autocast(self, dtype: torch.dtype) -> None:
        """Do any set-up that the device needs before autocast is enabled with this dtype."""

    def compile_options(
        self, backend: Backend, asked: dict[str, Any], is_own: bool
    ) -> dict[str, Any]:
        """Return the `torch.compile` options that replace Inductor's, or {} to keep Inductor.

        `is_own` is False when a library makes the call.
        """
        return backend.compile_options if "backend" in backend.compile_options else {}
