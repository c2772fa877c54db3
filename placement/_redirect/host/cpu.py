"""The CPU as CUDA's stand-in: one device, with the process's memory and generator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from placement._core.visibility import entries_of
from placement._errors import warn_once
from placement._redirect.hardware import Hardware

if TYPE_CHECKING:
    from placement._core.device import Backend, Device

__tracebackhide__ = True


def hardware_for(backend: Backend) -> Hardware:
    return Cpu() if backend.device_type == "cpu" else Hardware()


class Cpu(Hardware):
    has_ids = False
    stands_for_any_card = True

    def on_finding(self, backend: Backend, has_missed_a_seed: bool) -> None:
        from placement._select.chooser import global_chooser

        global_chooser.device(None)  # warns if there is hardware that torch cannot use

    def visible(self, devices: list[Device], cpu: Device, listed: str | None) -> list[Device]:
        is_hidden = listed is not None and entries_of(listed)[0][:1] in ("", "-")
        return [] if is_hidden else [cpu]

    def module(self, backend: Backend) -> Any:
        return None

    def allocated(self, device: Device) -> tuple[int, int]:
        import psutil

        resident = psutil.Process().memory_info().rss
        return resident, resident

    def seed_all(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def rng_state(self, device: Device) -> Any:
        return torch.get_rng_state()

    def set_rng_state(self, device: Device, state: torch.Tensor) -> None:
        torch.set_rng_state(state)

    def warn_of_autocast(self, dtype: torch.dtype) -> None:
        if dtype is torch.float16:
            warn_once(
                "float16 on the host",
                "The CPU's autocast leaves sums, powers, softmax and norms in float16, where "
                "CUDA's uses float32, so they may overflow. Prefer the program's option for "
                "bfloat16.",
            )
