import socket

import pytest
import torch

from tests.support import ROOT, losses, needs_simulator, run, run_code

pytestmark = [needs_simulator, pytest.mark.slow]
STEPS = ["--steps", "20"]


@pytest.fixture(scope="module")
def losses_on_cpu():
    return losses(run("examples/train.py", *STEPS, "--device", "cpu"))


def test_training_on_the_simulator_matches_the_cpu(losses_on_cpu):
    output = run("examples/train.py", *STEPS, "--device", "1", PLACEMENT_BACKEND="sim")
    assert "device sim:1" in output and losses_on_cpu[-1] < losses_on_cpu[0] - 0.5
    assert losses(output) == pytest.approx(losses_on_cpu, abs=1e-4)


@pytest.mark.parametrize(("backend", "vendor"), [("musa", "MooreThreads"), ("neuron", "AWS")])
def test_training_through_a_vendors_code_matches_the_cpu(backend, vendor, losses_on_cpu):
    output = run_code(f"""
        import runpy, sys, pytest
        from tests.fakes import stacks
        stacks.{backend}(pytest.MonkeyPatch())
        sys.argv[1:] = {STEPS}
        runpy.run_path("examples/train.py", run_name="__main__")
    """)
    assert f"device {backend}:0" in output and f"vendor {vendor}" in output
    assert losses(output) == pytest.approx(losses_on_cpu, abs=1e-4)


def test_a_checkpoint_resumes_on_another_device(tmp_path):
    def train(checkpoint, steps, device, *more):
        arguments = (tmp_path / checkpoint, "--steps", steps, "--device", device, *more)
        return losses(run("examples/full_training.py", *arguments, PLACEMENT_BACKEND="sim"))

    stayed = train("stayed", 6, "0")
    assert train("moved", 3, "1") + train("moved", 5, "0") == stayed[:5]
    # The noise on another vendor is other noise.
    assert train("moved", 6, "cpu", "--no-compile") == pytest.approx(stayed[5:], rel=0.02)


@pytest.mark.parametrize(
    ("backend", "devices"), [("cpu", ["cpu"] * 2), ("sim", ["sim:0", "sim:1"])]
)
def test_two_ranks_end_with_the_weights_of_one_process(backend, devices, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes", 1, "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    script = ["examples/distributed.py", "--save"]
    output = run(
        *launcher, *script, tmp_path / "two", PLACEMENT_BACKEND=backend, GLOO_SOCKET_IFNAME="lo"
    )
    run(*script, tmp_path / "one")
    assert sorted(output.splitlines()) == [
        f"rank {r} of 2 is on {d}" for r, d in enumerate(devices)
    ]
    torch.testing.assert_close(torch.load(tmp_path / "two"), torch.load(tmp_path / "one"))


def test_a_model_split_over_two_devices():
    pytest.importorskip("accelerate")
    output = run("examples/split_model.py")
    assert "sim:0   4" in output and "sim:1   4" in output and "agrees" in output


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_children(method):
    output = run("examples/workers.py", method, PLACEMENT_BACKEND="sim")
    assert "a child computed 3 on sim:0" in output
    assert "[16.0, 25.0, 36.0, 49.0] on sim:0, bound for sim:0" in output


def test_the_accelerator_benchmark_runs():
    code = """
        import timing, transfers
        from placement.testing import simulate
        timing.ROUNDS = 2
        transfers.run(simulate()[0], large_bytes=2**12, width=4)
    """
    assert "an epoch with prefetch" in run_code(code, paths=[ROOT / "benchmarks"])


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_rms_norm_from_source(backend):
    assert f"On {backend}" in run("examples/rms_norm.py", PLACEMENT_BACKEND=backend)
