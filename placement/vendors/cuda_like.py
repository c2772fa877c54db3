"""What the stacks that live in `torch.cuda` share: NVIDIA's, AMD's and MetaX's."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress

import torch

from placement._core import machine
from placement._core.device import Backend
from placement._errors import Fault
from placement._info import KernelBackend


def torch_build() -> str:
    """Which accelerator stack this torch was compiled for, or "cpu"."""
    local = torch.__version__.partition("+")[2].lower()
    if getattr(torch.version, "maca", None) or "metax" in local:
        return "maca"
    if torch.version.hip:
        return "dtk" if "dtk" in local or local.startswith("das") else "hip"
    if torch.version.cuda:
        return "corex" if hasattr(torch, "corex") or "corex" in local else "cuda"
    return "xpu" if getattr(torch.version, "xpu", None) else "cpu"


def describe_torch() -> str:
    stacks = {"cpu": "CPU-only", "hip": "ROCm", "maca": "MetaX"}
    build = torch_build()
    article = "an" if build == "xpu" else "a"
    return f"torch {torch.__version__} is {article} {stacks.get(build, build.upper())} build"


def quiet_count(count: Callable[[], int]) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns on every machine without a card
        return int(count())


def runtime_count() -> int:
    """Without the management library. After this, a forked child cannot use the runtime."""
    return quiet_count(getattr(torch._C, "_cuda_getDeviceCount", int))


def if_jax_has(*plugins: str) -> list[KernelBackend]:
    is_there = any(machine.has_package(f"{plugin}._triton") for plugin in plugins)
    return [KernelBackend.pallas, KernelBackend.jax] if is_there else []


class CudaLike(Backend):
    device_type, kind = "cuda", "gpu"
    distributed_backend = "gloo" if sys.platform == "win32" else "nccl"
    builds: tuple[str, ...]

    def probe(self) -> int | str:
        """Safe before a fork wherever the management library answers; `is_available` is not."""
        return quiet_count(self.module.device_count) if self.is_installed() else describe_torch()

    def start(self) -> int | None:
        # The management library also lists cards that the runtime cannot use.
        if count := runtime_count():
            return count
        # Lightning sets this, and `is_available` then asks the management library too.
        trusts_the_list = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
        if torch.cuda.is_available() and not (trusts_the_list and torch.backends.cuda.is_built()):
            return None
        said = "it finds no device"
        try:
            torch.cuda.init()
        except Exception as error:
            said = " ".join(str(error).split())
        cause = f"the driver lists {len(self.devices)} here, but the runtime cannot start: {said}"
        raise Fault(cause, self._remedy_for_a_start(said), saw_hardware=True)

    def index_reader(self) -> Callable[[], int]:
        with suppress(AttributeError, RuntimeError):  # the move itself will say what is wrong
            torch._C._cuda_getDevice()
            return torch._C._cuda_getDevice
        return self.current_index

    def _remedy_for_a_start(self, error: str) -> str:
        return "Check that this user may open the device, and that the driver fits this torch."

    def is_installed(self) -> bool:
        return torch_build() in self.builds
