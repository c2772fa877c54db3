import subprocess
import sys

import pytest
import torch
from torch import nn

from placement import PlacementError, to_device
from placement.testing import simulate
from tests.support import (
    environment,
    needs_simulator,
    numbers,
    run,
    run_code,
    start_simulator,
    transfers_during,
)


def test_mixed_devices_are_an_error_as_on_cuda(sim):
    x = numbers().to(sim[0])
    for other in (numbers(), numbers().to(sim[1])):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    assert (x + torch.tensor(1.0))[torch.tensor([2])].tolist() == [4]
    with pytest.raises(RuntimeError, match="invalid device ordinal 2"):
        x.to("sim:2")


def test_memory_is_capped_and_unwritten_memory_is_nan():
    device = start_simulator(memory=2**20)[1]
    assert torch.empty(4, device=device).isnan().all()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**20, device=device)


def test_transfers_are_counted_and_computing_is_not(sim):
    def work():
        x = numbers(1, 1, 4).to(sim[0]).to(sim[1])
        return nn.functional.conv1d(x * 2, x).cpu()

    assert transfers_during(work)[1]._asdict() == {"up": 1, "down": 1, "across": 1, "waits": 2}


def test_copies_really_are_late(sim):
    pinned = numbers().pin_memory()
    reused_early = pinned.to(sim[0], non_blocking=True)
    pinned.zero_()
    assert reused_early.tolist() == [0, 0, 0]

    read_early = numbers().to(sim[0]).to("cpu", non_blocking=True)
    assert read_early.isnan().all()
    torch.sim.synchronize(0)
    assert read_early.tolist() == [1, 2, 3]

    with torch.Stream(sim[0]) as side:
        not_awaited = numbers().to(sim[0], non_blocking=True)
    assert not_awaited.isnan().all()
    torch.sim.current_stream(0).wait_stream(side)
    assert not_awaited.tolist() == [1, 2, 3]


@pytest.mark.parametrize("keep", [True, False])
def test_module_to_keeps_or_replaces_parameters(keep):
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert (layer.to(start_simulator(keep_parameters=keep)[0]).weight is weight) == keep


def test_convolution_and_batch_norm_agree_with_the_cpu(sim):
    results = []
    for device in ("cpu", sim[1]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 3))
        to_device(model, device)(torch.randn(2, 2, 5, 5).to(device)).square().mean().backward()
        results.append([t.cpu() for t in (*model.buffers(), *(p.grad for p in model.parameters()))])
    torch.testing.assert_close(*results)


def test_bad_settings_and_a_taken_slot(sim):
    for settings in ({"count": 0}, {"count": 17}, {"memory": -1}, {"memory": "1GB"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            simulate(**settings)
    with pytest.raises(PlacementError, match="'sim' has it"):
        simulate("musa")


def test_old_torch_is_told_so(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0")
    with pytest.raises(PlacementError, match="needs torch 2.9"):
        simulate("other")


@needs_simulator
def test_a_bad_name_and_a_missing_compiler_are_explained(tmp_path):
    code = """
        from placement import testing
        for name in ("cuda", "sim"):
            try:
                testing.simulate(name)
            except Exception as error:
                print(error)
    """
    output = run_code(code, XDG_CACHE_HOME=str(tmp_path), PATH="", CXX="")
    assert "cannot be called 'cuda'" in output and "needs a C++20 compiler" in output


@needs_simulator
def test_two_processes_that_start_at_once_compile_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho >> {tmp_path}/builds\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    variables = environment(
        XDG_CACHE_HOME=str(tmp_path), CXX=str(compiler), PLACEMENT_BACKEND="sim"
    )
    command = [sys.executable, "-c", "import placement; print(placement.get_device(1))"]
    jobs = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(2)]
    assert [job.communicate()[0] for job in jobs] == [b"sim:1\n"] * 2
    assert (tmp_path / "builds").read_text() == "\n"


@needs_simulator
def test_the_fixture_does_nothing_until_asked_and_then_cleans_up(tmp_path):
    (tmp_path / "test_mine.py").write_text("""
import sys
import placement

def test_before():
    assert "torch" not in sys.modules
    placement.set_device("meta")

def test_during(sim_device):
    assert str(sim_device) == placement.device_manager.get_device_str(None) == "sim:0"
    placement.set_device(1)

def test_after():
    assert placement.get_device().type == "meta"
    assert placement.device_manager.backend == placement.DeviceManager().backend == "cpu"

def test_again(sim_device):
    assert placement.get_device() == sim_device
""")
    assert "4 passed" in run("-m", "pytest", "-q", cwd=tmp_path)
