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
    after_import("torch.distributed.tensor._random", _replace_the_tracker)


def _replace_the_tracker(module: ModuleType) -> None:
    """Put `ShardSeeder` in place of torch's tracker, from torch 2.9 on. An older torch warns."""
    if torch.__version__ >= "2.9":
        vars(module)["OffsetBasedRNGTracker"] = ShardSeeder
        patch(module, "is_rng_supported_mesh", lambda ask, mesh: _is_the_gpus(mesh) or ask(mesh))


def _is_the_gpus(mesh: Any) -> bool:
    return mesh.device_type == "cpu" and not is_the_hosts(mesh)


class ShardSeeder:
    """Seeds each draw of a DTensor on the emulated GPU from its shard and the shared generator."""

    distribute_region_enabled = True

    def __init__(self, device_mesh: Any, run_state_sync: bool = True) -> None:
        """Give each rank's generator the state of rank 0's, unless told not to."""
        if run_state_sync:
            with DisableTorchFunction():
                torch.distributed.broadcast(state := default_generator.get_state(), 0)
            default_generator.set_state(state)

    @contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        """Seed for this rank's shard during the block. Every rank's generator advances alike."""
        if not (self.distribute_region_enabled and _is_the_gpus(spec.mesh)):
            yield
            return
        with DisableTorchFunction(), _disable_current_modes():
            shared = int(torch.randint(2**62, (), generator=generator))
        places = zip(spec.mesh.get_coordinate() or (), spec.placements, strict=False)
        shard = [n for n, how in places if not (how.is_replicate() or how.is_partial())]
        state = default_generator.get_state()
        default_generator.manual_seed(hash((shared, *shard)))
        try:
            yield
        finally:
            default_generator.set_state(state)
