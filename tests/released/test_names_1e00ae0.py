"""The names, arguments and members that 1e00ae0 added. A later version may add to them."""

import pickle
import sys

import pytest
import torch
from torch import nn

import placement
from placement import DeviceManager, GPUVendor, device_manager, get_device, reclaim, where
from placement.kernels import CompileError, Program
from placement.vendors import Vendor
from tests.released import test_names
from tests.support import CPU, numbers, start_simulator, warns_once


def to_device(
    tensor,
    device_id=None,
    *,
    dtype=None,
    non_blocking=False,
    skip_keys=(),
    arrays=False,
    keep_dtype=(),
    device,
): ...


def prefetch(
    batches,
    device_id=None,
    *,
    depth=2,
    dtype=None,
    skip_keys=(),
    arrays=False,
    keep_dtype=(),
    device,
): ...


def program(source, *, kernels=(), defines=None, fast_math=False, options=None, keep=None): ...


# The default of `device=` is private, so none is given here.
SIGNATURES = {
    "placement:to_device": to_device,
    "placement:prefetch": prefetch,
    "placement:place": (
        lambda device_id=None, *, dtype=None, direct=False, skip_keys=(), keep_dtype=(), device: 0
    ),
    "placement:reclaim": lambda: 0,
    "placement:device_manager.peak_memory": lambda device_id=None, *, reset=False, device: 0,
    "placement:device_manager.autocast": lambda dtype=None, device_id=None, *, device: 0,
    "placement:device_manager.grad_scaler": lambda device_id=None, *, device: 0,
    "placement:device_manager.rng_state": lambda: 0,
    "placement:device_manager.set_rng_state": lambda state: 0,
    "placement.vendors:Vendor.mark_step": lambda self: 0,
    "placement.kernels:Program": program,
    "placement.kernels:Program.set_constant": lambda self, name, tensor: 0,
    "placement.kernels:Program.compile_for": lambda self, arch: 0,
    "placement.testing:simulate": (
        lambda name="sim", *, count=2, memory=None, keep_parameters=True, amp_dtype=None: 0
    ),
}
EXPORTS = {"placement": "reclaim", "placement.kernels": "Program CompileError"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds(name, monkeypatch):
    monkeypatch.setattr(test_names, "SIGNATURES", SIGNATURES)
    test_names.test_every_released_call_still_binds(name)


@pytest.mark.parametrize("module", EXPORTS)
def test_a_star_import_gives_every_released_name(module, monkeypatch):
    monkeypatch.setattr(test_names, "EXPORTS", EXPORTS)
    test_names.test_a_star_import_gives_every_released_name(module)


# `device=`

TAKE_AN_ID = {
    "get_device": get_device,
    "set_device": placement.set_device,
    "to_device": lambda **given: placement.to_device(numbers(), **given).device,
    "place": lambda **given: placement.place(**given)(lambda: nn.Linear(1, 1))().weight.device,
    "prefetch": lambda **given: [x.device for x in placement.prefetch([numbers()], **given)],
    "get_device_str": device_manager.get_device_str,
    "to_torch_device": device_manager.to_torch_device,
    "move_tensor_to_device": (
        lambda **given: device_manager.move_tensor_to_device(numbers(), **given).device
    ),
    "info": device_manager.info,
    "memory": lambda **given: device_manager.memory(**given)[1],
    "peak_memory": lambda **given: device_manager.peak_memory(**given) is None,
    "synchronize": device_manager.synchronize,
    "autocast": lambda **given: type(device_manager.autocast(**given)),
    "grad_scaler": lambda **given: device_manager.grad_scaler(**given).is_enabled(),
}


@pytest.mark.parametrize("device_id", [1, "cpu"])
@pytest.mark.parametrize("name", TAKE_AN_ID)
def test_device_means_device_id(name, device_id):
    start_simulator(amp_dtype=torch.float16)
    assert TAKE_AN_ID[name](device=device_id) == TAKE_AN_ID[name](device_id=device_id)


@pytest.mark.parametrize("name", TAKE_AN_ID)
def test_giving_both_is_an_error(name):
    with pytest.raises(TypeError):
        TAKE_AN_ID[name](device_id="cpu", device="cpu")


# `keep_dtype=` beside `to_device`


def test_place_keeps_a_dtype(device_or_meta):
    placed = placement.place(device_or_meta, dtype=torch.half, keep_dtype="bias")
    layer = placed(lambda: nn.Linear(1, 1))()
    assert layer.weight.dtype == torch.half
    assert (layer.bias.device, layer.bias.dtype) == (device_or_meta, torch.float32)


def test_prefetch_keeps_a_dtype(device):
    batches = [{"image": numbers(), "boxes": numbers()}]
    (batch,) = placement.prefetch(batches, device, dtype=torch.half, keep_dtype="boxes")
    assert batch["image"].dtype == torch.half
    assert (batch["boxes"].device, batch["boxes"].dtype) == (device, torch.float32)


# Memory


def test_where_alone_lists_what_holds_memory(sim):
    table = torch.ones(64, 32, device=sim[1])
    (row,) = (row for row in where() if row.path.split()[0] == "table")
    assert (row.device, row.dtype, row.shape) == (sim[1], torch.float32, (64, 32))
    assert row.nbytes == table.nbytes


def test_reclaim_frees_what_an_old_traceback_holds(sim):
    def step():
        activations = torch.ones(2**18, device=sim[0])
        raise ValueError(activations.shape)

    kept = numbers().to(sim[0])
    try:
        step()
    except ValueError as error:
        sys.last_traceback = error.__traceback__  # as an interactive prompt does
    assert reclaim() >= 2**20
    assert kept.tolist() == [1, 2, 3]


def test_peak_memory(sim):
    device_manager.peak_memory(1, reset=True)
    before = device_manager.peak_memory(1)
    torch.ones(2**18, device=sim[1])
    assert device_manager.peak_memory(1, reset=True) >= 2**20
    assert device_manager.peak_memory(1) <= before
    assert device_manager.peak_memory("cpu") is None


# Training


@pytest.mark.parametrize(
    ("amp_dtype", "asked", "expected"),
    [
        (None, None, torch.float32),
        (torch.float16, None, torch.float16),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float16, torch.bfloat16, torch.bfloat16),
    ],
)
def test_autocast(amp_dtype, asked, expected):
    x = numbers(2, 2).to(start_simulator(amp_dtype=amp_dtype)[0])
    with device_manager.autocast(asked):
        assert (x @ x).dtype == expected


@pytest.mark.parametrize("amp_dtype", [None, torch.float16, torch.bfloat16])
def test_a_scaler_is_enabled_only_for_float16(amp_dtype):
    start_simulator(amp_dtype=amp_dtype)
    scaler = device_manager.grad_scaler()
    assert device_manager.info().amp_dtype == amp_dtype
    assert isinstance(scaler, torch.amp.GradScaler)
    assert scaler.is_enabled() == (amp_dtype is torch.float16)


def test_a_restored_random_state_repeats_the_numbers(sim):
    def draw():
        return [torch.rand(2, device=device).tolist() for device in (CPU, sim[0])]

    state, expected = pickle.dumps(device_manager.rng_state()), draw()
    device_manager.set_rng_state(pickle.loads(state))
    assert draw() == expected


# Plug-ins


class Minimal(Vendor):
    name, device_type = "minimal", "sim"


def test_a_vendors_defaults():
    vendor = Minimal()
    assert vendor.gpu_vendor is GPUVendor.Unknown
    assert vendor.distributed_backend == "gloo"
    assert vendor.has_float64 is True
    assert vendor.mark_step() is None


def test_a_vendor_may_lack_float64(sim):
    class Narrow(Minimal):
        has_float64 = False

    with warns_once("float64"):
        moved = DeviceManager(vendors=[Narrow()]).move_tensor_to_device(numbers().double())
    assert moved.dtype == torch.float32


def test_a_vendor_is_told_of_each_step(sim):
    steps = []

    class Lazy(Minimal):
        def mark_step(self):
            steps.append("step")

    DeviceManager(vendors=[Lazy()]).mark_step()
    assert steps == ["step"]


# Kernels

SOURCE = """
__constant__ float offset[1];
template <class T> __global__ void reverse(T* x) {
  extern __shared__ float staged[];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[COUNT - 1 - threadIdx.x] + offset[0];
}
__global__ void fill(float* x, float value, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = value;
}
"""


@pytest.fixture
def compiled(sim):
    return Program(SOURCE, kernels=["reverse<float>"], defines={"COUNT": 3})


def test_a_program_keeps_its_source():
    assert Program(SOURCE).source == SOURCE


@pytest.mark.parametrize(
    "launch",
    [
        lambda kernel, x: kernel(x, grid=1, block=(3, 1, 1), shared_bytes=12),
        lambda kernel, x: kernel.prepare(3, 3)(x, shared_bytes=12),
        lambda kernel, x: kernel.prepare(global_size=3, local_size=3)(x, shared_bytes=12),
    ],
    ids=["direct", "prepared", "prepared by keyword"],
)
def test_a_launch_with_shared_memory_and_a_constant(launch, compiled, sim):
    x = numbers().to(sim[1])
    compiled.set_constant(name="offset", tensor=torch.tensor([10.0]).to(sim[1]))
    launch(compiled["reverse<float>"], x)
    assert x.tolist() == [13, 12, 11]


@pytest.mark.parametrize("options", [{}, {"shared_bytes": 4}])
def test_a_launch_in_the_default_blocks(options, compiled, sim):
    x = torch.zeros(300, device=sim[1])
    compiled["fill"].prepare(300)(x, 2.0, 300, **options)
    assert x.tolist() == [2] * 300


def test_a_kernels_own_limit(compiled, sim):
    assert compiled["fill"].max_threads_per_block(device=sim[1]) == 1024


def test_a_compile_error_is_a_placement_error():
    assert issubclass(CompileError, placement.PlacementError)


def test_a_compile_error_has_the_log_and_the_source(sim):
    source = "__global__ void broken(float* x) { x[0] = undeclared; }"
    with pytest.raises(CompileError) as caught:
        Program(source)["broken"](numbers().to(sim[1]), grid=1, block=1)
    assert "undeclared" in caught.value.log
    assert caught.value.source == source
