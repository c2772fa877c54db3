"""Makes a distributed tensor's shards draw different numbers, and its replicas the same ones.

torch does that only on an accelerator (torch/distributed/tensor/_random.py). On the CPU, ranks with
one seed would give every shard of a weight the same values.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch._C import DisableTorchFunction, default_generator
from torch.utils._python_dispatch import _disable_current_modes

from placement._core.imports import after_import
from placement._redirect.meshes import is_the_hosts
from placement._redirect.patches import patch

__tracebackhide__ = True


def start() -> None:
    """Patch DTensor's random functions, so that they treat the emulated GPU as an accelerator."""
    name = "tensor._random" if torch.__version__ >= "2.5" else "_tensor.random"
    after_import(f"torch.distributed.{name}", _replace_the_trackers)


def _replace_the_trackers(module: ModuleType) -> None:
    """Put our seeders in place of torch's trackers, which need a generator with an offset."""
    seeder = ShardSeeder if torch.__version__ >= "2.9" else SelfContainedSeeder
    vars(module)["OffsetBasedRNGTracker"] = seeder
    if hasattr(module, "TensorParallelRNGTracker"):
        vars(module)["TensorParallelRNGTracker"] = TensorParallelSeeder
    patch(module, "is_rng_supported_mesh", lambda ask, mesh: _is_the_gpus(mesh) or ask(mesh))


def _is_the_gpus(mesh: Any) -> bool:
    return mesh.device_type == "cpu" and not is_the_hosts(mesh)


class ShardSeeder:
    """Seeds each draw of a DTensor on the emulated GPU from its shard and a shared generator."""

    distribute_region_enabled = True
    _shared = default_generator

    def __init__(self, device_mesh: Any = None, run_state_sync: bool = True) -> None:
        """Give each rank's shared generator the state of rank 0's, unless told not to."""
        with DisableTorchFunction(), _disable_current_modes():
            state = default_generator.get_state()
            if run_state_sync:
                torch.distributed.broadcast(state, 0)
            self._shared.set_state(state)

    @contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        """Seed for this rank's shard during the block. Every rank's generator advances alike."""
        if not (self.distribute_region_enabled and _is_the_gpus(spec.mesh)):
            yield
            return
        with DisableTorchFunction(), _disable_current_modes():
            shared = int(torch.randint(2**62, (), generator=generator or self._shared))
        places = zip(spec.mesh.get_coordinate() or (), spec.placements, strict=False)
        shard = [n for n, how in places if not (how.is_replicate() or how.is_partial())]
        state = default_generator.get_state()
        default_generator.manual_seed(hash((shared, *shard)))
        try:
            yield
        finally:
            default_generator.set_state(state)


class SelfContainedSeeder(ShardSeeder):
    """The seeder before torch 2.9, where DTensors stop following the device's generator."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._shared = torch.Generator()
        super().__init__(*arguments, **options)

    def _manual_seed(self, seed: int) -> None:
        self._shared.manual_seed(seed)


class TensorParallelSeeder(SelfContainedSeeder):
    """The seeder that `parallelize_module` sets before torch 2.6, with a seed for each rank."""

    def __init__(self, device_type: str = "cpu") -> None:
        super().__init__(run_state_sync=False)

    def _manual_seed(self, mesh: Any, base_seed: int = 1234) -> None:
        self._shared.manual_seed(base_seed + mesh.get_local_rank())
