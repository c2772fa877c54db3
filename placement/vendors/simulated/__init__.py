"""A simulated accelerator in torch's PrivateUse1 slot, backed by host memory."""

from __future__ import annotations

from typing import Any

import torch

from placement._errors import PlacementError
from placement._info import KernelBackend
from placement.vendors.base import GPU_DTYPES, Fault, Vendor, interpreted_triton
from placement.vendors.simulated import install


class SimulatedVendor(Vendor):
    name = device_type = "sim"
    _packs = True
    _compile_options = {"backend": "aot_eager"}  # inductor generates no code for it

    def __init__(self) -> None:
        self._is_automatic = install.state.preferred

    def probe(self) -> int | str:
        if not self._is_installed():
            return "the simulator is off (call placement.testing.simulate() to turn it on)"
        return super().probe()

    def _is_installed(self) -> bool:
        return install.state.name == self.name

    def _prepare(self) -> None:
        if not self._is_installed():
            try:
                install.install(self.name)
            except PlacementError as error:
                raise Fault(str(error), "") from error

    def _facts(self, index: int) -> dict[str, Any]:
        return super()._facts(index) | {"_dtypes": GPU_DTYPES | {torch.bfloat16}}

    def _kernel_backends(self, index: int) -> list[KernelBackend]:
        return interpreted_triton()
