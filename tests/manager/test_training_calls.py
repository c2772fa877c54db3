"""Mixed precision, random state and peak memory, through the manager."""

import io

import pytest
import torch

from placement import DeviceManager, device_manager, set_device, to_device
from tests.fakes import stacks
from tests.support import needs_simulator, run, start_simulator, warns_once


def product(device):
    square = torch.ones(2, 2, device=device)
    return square @ square


@pytest.mark.parametrize("amp_dtype", [None, torch.float16, torch.bfloat16])
def test_autocast_and_the_scaler_follow_the_device(amp_dtype):
    device = start_simulator(amp_dtype=amp_dtype)[0]
    assert device_manager.autocast()(product)(device).dtype == (amp_dtype or torch.float32)
    assert device_manager.info().amp_dtype is amp_dtype
    assert isinstance(device_manager.grad_scaler(), torch.amp.GradScaler)
    assert device_manager.grad_scaler().is_enabled() == (amp_dtype is torch.float16)


def test_a_given_dtype_beats_the_devices_own():
    device = start_simulator(amp_dtype=torch.float16)[0]
    assert device_manager.autocast(torch.bfloat16)(product)(device).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("version", "amp_dtype"),
    [("2.5.0", None), ("2.7.1", None), ("2.8.0a0+git1", torch.float16), ("2.10.0", torch.float16)],
)
def test_mps_gets_float16_only_where_torchs_scaler_works(version, amp_dtype, monkeypatch):
    stacks.mps(monkeypatch)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert device_manager.info().amp_dtype is amp_dtype
    assert device_manager.grad_scaler().is_enabled() == (amp_dtype is torch.float16)


@pytest.mark.parametrize("has_fp64", [True, False])
def test_an_intel_gpu_gets_a_scaler_only_if_it_has_float64(has_fp64, monkeypatch):
    stacks.xpu(monkeypatch, has_fp64=has_fp64, converts_bfloat16=False)
    assert device_manager.grad_scaler().is_enabled() == has_fp64


def test_a_dtype_and_a_device_may_be_given(sim):
    with device_manager.autocast(torch.bfloat16, "cpu"):
        assert (product("cpu").dtype, product(sim[0]).dtype) == (torch.bfloat16, torch.float32)


def test_doing_nothing_leaves_an_outer_autocast_on(sim):
    with torch.autocast("sim", torch.float16), device_manager.autocast():
        assert product(sim[0]).dtype == torch.float16


def test_asking_for_float32_turns_an_outer_autocast_off(sim):
    with torch.autocast("sim", torch.float16), device_manager.autocast(torch.float32):
        assert product(sim[0]).dtype == torch.float32


@pytest.mark.parametrize("mistake", ["cuda", 0, torch.int8, "bf16"])
def test_what_is_no_dtype_for_autocast_is_refused(mistake):
    with pytest.raises(ValueError, match="an id goes second"):
        device_manager.autocast(mistake)


def test_autocast_compiles_whole(sim):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        with device_manager.autocast():
            return x @ x

    square = torch.ones(2, 2, device=sim[0])
    assert step(square).dtype == torch.float32
    start_simulator(amp_dtype=torch.bfloat16)
    assert step(square).dtype == torch.bfloat16


def draws(device):
    return torch.rand(2).tolist(), torch.rand(2, device=device).tolist()


def test_a_state_survives_a_file_a_move_and_another_index(sim):
    draws(sim[0])
    file = io.BytesIO()
    torch.save(device_manager.rng_state(), file)
    expected = draws(sim[0])
    file.seek(0)
    state = to_device(torch.load(file, weights_only=True), 1, dtype=torch.float16)
    set_device(1)
    device_manager.set_rng_state(state)
    assert draws(sim[1]) == expected


@pytest.mark.parametrize("backends", [("sim", "cpu"), ("cpu", "sim")])
def test_another_vendors_state_restores_the_cpus_part(backends, sim):
    saver, loader = (DeviceManager(backend=backend) for backend in backends)
    state, expected = saver.rng_state(), torch.rand(2)
    with warns_once(f"Only the CPU's part.*it is from {backends[0]}"):
        loader.set_rng_state(state)
        loader.set_rng_state(state)
    assert torch.rand(2).equal(expected)


@pytest.mark.parametrize("part", ["cpu", "device"])
def test_a_damaged_state_changes_nothing(part, sim):
    damaged = device_manager.rng_state() | {part: torch.zeros(3, dtype=torch.uint8)}
    draws(sim[0])
    before = device_manager.rng_state()
    with pytest.raises(RuntimeError):
        device_manager.set_rng_state(damaged)
    assert all(device_manager.rng_state()[key].equal(before[key]) for key in ("cpu", "device"))


def test_a_bare_tensor_is_refused():
    with pytest.raises(TypeError, match="torch.set_rng_state"):
        device_manager.set_rng_state(torch.get_rng_state())


def test_the_peak_is_kept_until_it_is_reset(sim):
    device_manager.peak_memory(1, reset=True)
    base = device_manager.peak_memory(1)
    torch.empty(2**20, dtype=torch.uint8, device=sim[1])
    assert device_manager.peak_memory(1, reset=True) == base + 2**20
    assert device_manager.peak_memory(1) == base


@pytest.mark.parametrize("stack", [stacks.cpu_only, stacks.mps])
def test_there_is_no_peak_where_the_stack_keeps_none(stack, monkeypatch):
    stack(monkeypatch)
    assert device_manager.peak_memory(reset=True) is None


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype"), [("cpu", "bfloat16"), ("sim", "bfloat16"), ("sim", "float16")]
)
def test_a_resumed_run_is_exactly_one_that_never_stopped(backend, dtype, tmp_path):
    def train(file, steps):
        return run(
            "-m", "tests.manager.llama", tmp_path / file, steps, dtype, PLACEMENT_BACKEND=backend
        )

    whole = train("whole", 8)
    assert f"torch.{dtype} scale {'65536' if dtype == 'float16' else '1'}" in whole
    assert train("stopped", 4) + train("stopped", 8) == whole
