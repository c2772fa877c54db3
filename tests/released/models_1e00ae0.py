"""A user's classes, and the other things that `stored/` has from 1e00ae0."""

import torch
from torch import nn

from placement import (
    DLDeviceType,
    GPUVendor,
    PlacementError,
    PlacementWarning,
    device_manager,
    place,
)
from placement.kernels import CompileError, KernelBackend, Program

SOURCE = "template <class T> __global__ void add(T* x) { x[threadIdx.x] += BY + EXTRA; }"
BROKEN_SOURCE = "__global__ void broken(float* x) { x[0] = undeclared; }"


@place(device="cpu", dtype=torch.bfloat16, keep_dtype="positions")
class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.positions = torch.tensor([257.0, 999.0])
        nn.init.ones_(self.weight)
        nn.init.ones_(self.bias)


@place(1, dtype=torch.float16, skip_keys="counts", keep_dtype="scale")
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
        self.head.weight = nn.init.ones_(self.tokens.weight)
        self.scale, self.counts = torch.tensor([2049.0]), torch.zeros(3)

    def forward(self, tokens):
        return self.head(self.tokens(tokens)) * self.scale


def built_on_the_cpu():
    """Needs no simulator, to write or to open."""
    options = {"kernels": ["add<float>"], "defines": {"BY": 3}, "fast_math": True}
    program = Program(SOURCE, **options, options={"host": "-DEXTRA=10"}, keep="kept")
    torch.manual_seed(11)
    return {
        "model": Rotary(),
        "program": program,
        "info": device_manager.info("cpu"),
        "enums": {
            kind: dict(kind.__members__) for kind in (GPUVendor, DLDeviceType, KernelBackend)
        },
        "error": PlacementError("cannot be placed"),
        "warning": PlacementWarning("not quite as asked"),
        "compile error": _compile_error(),
        "random": device_manager.rng_state(),
        "drawn next": torch.rand(2).tolist(),
    }


def built_on_the_simulator():
    return Tied()


def _compile_error():
    try:
        Program(BROKEN_SOURCE)["broken"](torch.ones(1), grid=1, block=1)
    except CompileError as error:
        return error
