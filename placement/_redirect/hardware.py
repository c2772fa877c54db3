"""The questions to which an accelerator and the CPU, as CUDA's stand-in, give different answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from placement._core.visibility import visible_indices

if TYPE_CHECKING:
    from placement._core.device import Backend, Device

__tracebackhide__ = True


class Hardware:
    """An accelerator's answers. `host/` has the CPU's."""

    has_ids = True  # torch takes its devices' indices, as in `device_ids=`
    stands_for_any_card = False

    def on_finding(self, backend: Backend, has_missed_a_seed: bool) -> None:
        from placement._select.chooser import global_chooser

        if has_missed_a_seed:
            global_chooser.seed_devices(torch.initial_seed())

    def visible(self, devices: list[Device], cpu: Device, listed: str | None) -> list[Device]:
        """Return the devices that the program sees, given the value of CUDA's variable."""
        return [devices[index] for index in visible_indices(listed, len(devices))]

    def module(self, backend: Backend) -> Any:
        """Return the vendor's counterpart of `torch.cuda`, if there is one."""
        return backend.module

    def allocated(self, device: Device) -> tuple[int, int] | None:
        return device.allocated()

    def seed_all(self, seed: int) -> None:
        from placement._select.chooser import global_chooser

        global_chooser.seed_devices(seed)

    def rng_state(self, device: Device) -> Any:
        return device.rng_state()

    def set_rng_state(self, device: Device, state: torch.Tensor) -> None:
        is_a_number = isinstance(device.rng_state(), int)
        device.set_rng_state(int.from_bytes(state.tolist(), "little") if is_a_number else state)

    def warn_of_autocast(self, dtype: torch.dtype) -> None:
        """Say where its autocast differs from CUDA's enough to matter."""
