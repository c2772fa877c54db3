"""Apple's GPUs, through Metal Performance Shaders."""

from __future__ import annotations

import platform
import sys
from typing import Any

import torch

from placement._dlpack import DLDeviceType
from placement._info import GPUVendor, KernelBackend
from placement.vendors.base import GPU_DTYPES, Fault, Vendor
from placement.vendors.names import identify


class AppleVendor(Vendor):
    name = device_type = "mps"
    gpu_vendor = GPUVendor.Apple
    _kind = "gpu"
    _dlpack_code = DLDeviceType.kDLMetal
    # This also turns off non_blocking, which corrupts data here (pytorch/pytorch#139550).
    _has_streams = False

    def probe(self) -> int | str:
        if torch.backends.mps.is_available():
            return 1
        if sys.platform == "darwin" and platform.machine() == "arm64":
            built = self._is_installed()
            raise Fault(
                "Metal is not available to this process" if built else "torch has no MPS support",
                "Update macOS and torch. A virtual machine may have no access to the GPU.",
                saw_hardware=True,
            )
        return "this is not a Mac with Metal"

    def _is_installed(self) -> bool:
        return bool(torch.backends.mps.is_built())

    def _synchronize(self, index: int) -> None:
        torch.mps.synchronize()

    def _manual_seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)

    def _memory(self, index: int) -> tuple[int, int] | None:
        total = self._call("recommended_max_memory")  # from torch 2.5
        return (max(total - torch.mps.driver_allocated_memory(), 0), total) if total else None

    def _has_float64(self, index: int) -> bool:
        return False

    def _device_name(self, index: int) -> str:
        return str(_ask_backend("get_name") or "Apple GPU")

    def _maker(self, index: int) -> GPUVendor:
        return identify(self._device_name(index), "mps")

    def _is_integrated(self, index: int) -> bool | None:
        return self._maker(index) is not GPUVendor.AMD

    def _facts(self, index: int) -> dict[str, Any]:
        bfloat16 = _ask_backend("is_macos_or_newer", 14, 0)
        return {
            "total_memory": self._call("recommended_max_memory"),
            "compute_units": _ask_backend("get_core_count"),
            "amp_dtype": torch.float16 if torch.amp.is_autocast_available("mps") else None,
            "_dtypes": GPU_DTYPES | ({torch.bfloat16} if bfloat16 else set()),
        }

    def _kernel_backends(self, index: int) -> list[KernelBackend]:
        return [KernelBackend.mps]


def _ask_backend(function: str, *arguments: int) -> Any:
    """None where this torch lacks the function, or has only its Python half."""
    try:
        return getattr(torch.backends.mps, function)(*arguments)
    except AttributeError:
        return None
