"""A simulated accelerator in torch's PrivateUse1 slot, backed by host memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from placement._core.device import GPU_DTYPES, Backend, Clues, Device
from placement._errors import Fault, PlacementError
from placement._info import KernelBackend
from placement._simulator import install
from placement.vendors.cpu import interpreted_triton

if TYPE_CHECKING:
    from placement._core.source import Loaded, Source


class _SimulatedDevice(Device):
    @property
    def amp_dtype(self) -> torch.dtype | None:
        return install.state.settings.amp_dtype if install.state.settings else None

    def _facts(self) -> dict[str, Any]:
        size = self.backend.call("mem_get_info", self.index)[1]  # which `simulate` can change
        return super()._facts() | {
            "total_memory": size,
            "amp_dtype": self.amp_dtype,
            "_dtypes": GPU_DTYPES | {torch.bfloat16},
        }

    def load_program(self, source: Source) -> Loaded:
        from placement.vendors.compilers.host import OnHost

        return OnHost(source, first=lambda: torch.ops.placement_sim.run_queued(self.index))

    def kernel_backends(self) -> list[KernelBackend]:
        return interpreted_triton()


class Simulated(Backend):
    name = device_type = "sim"
    device_class, clues, packs = _SimulatedDevice, Clues(), True
    compile_options = {"backend": "aot_eager"}  # inductor generates no code for it

    def __init__(self) -> None:
        super().__init__()
        self.is_automatic = install.state.preferred

    def is_installed(self) -> bool:
        return install.state.name == self.name and install.state.settings is not None

    def prepare(self) -> None:
        if not self.is_installed():
            try:
                install.install(self.name)
            except PlacementError as error:
                raise Fault(str(error), "") from error

    def probe(self) -> int | str:
        if not self.is_installed():
            return "the simulator is off (call placement.testing.simulate() to turn it on)"
        return super().probe()
