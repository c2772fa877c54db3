"""The contract and the examples on an accelerator. `python -m tests.hardware` runs these."""

import pytest

from placement import device_manager
from tests.support import losses, run
from tests.vendors import contract


@pytest.fixture(autouse=True)
def accelerator(request, host):
    if not request.config.getoption("--on"):
        pytest.skip("needs a device, given with --on")


def example(name, *arguments):
    return run(f"examples/{name}.py", *arguments, hide=False)


def test_answers():
    contract.check_answers()


def test_moves():
    contract.check_moves()


def test_training_matches_the_cpu():
    ours, cpus = (example("train", "--steps", 20, "--device", device) for device in ("0", "cpu"))
    assert f"backend {device_manager.backend}" in ours
    assert losses(ours) == pytest.approx(losses(cpus), abs=1e-2)


def test_full_training(tmp_path):
    # Compiling can take minutes, and needs a compiler that the machine may lack.
    found = losses(example("full_training", tmp_path / "run.pt", "--steps", 30, "--no-compile"))
    assert found[-1] < found[0]


def test_workers():
    assert f"a child computed 3 on {device_manager.get_device_str(0)}" in example(
        "workers", "spawn"
    )


def test_one_process_of_the_distributed_example(tmp_path):
    example("distributed", "--save", tmp_path / "weights")
    assert (tmp_path / "weights").exists()


def test_the_doctor_finds_no_fault():
    assert "computes" in run("-m", "placement", "doctor", hide=False)
