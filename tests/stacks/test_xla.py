"""Real torch_xla on its CPU runtime: the stack under Neuron and TPU. Run by `make test-xla`."""

import os

import pytest
import torch
from torch import nn

from placement import DeviceManager, GPUVendor, device_manager, get_device, prefetch, to_device
from tests.project import FOR_CUDA, RUN, Project
from tests.support import losses, run
from tests.vendors import contract

pytestmark = pytest.mark.stack


@pytest.fixture(autouse=True)
def torch_xla(host, monkeypatch):
    if (os.environ.get("PJRT_DEVICE"), os.environ.get("TPU_SKIP_MDS_QUERY")) != ("CPU", "1"):
        pytest.skip("run it with `make test-xla`")
    monkeypatch.setenv("PLACEMENT_BACKEND", "xla")
    return pytest.importorskip("torch_xla")


def test_it_is_neither_a_tpu_nor_neuron(monkeypatch):
    monkeypatch.delenv("PLACEMENT_BACKEND")
    info = device_manager.info("xla:1")
    assert (device_manager.backend, info.backend, info.vendor) == ("cpu", "xla", GPUVendor.Unknown)
    assert get_device("tpu", fallback="cpu") == get_device("neuron", fallback="cpu") == get_device()


def test_the_contract():
    contract.check_answers()
    contract.check_moves()


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("marked_by", ["mark_step", "prefetch", "nothing"])
def test_the_pending_graph_stays_bounded(marked_by, index, torch_xla):
    total, sizes, batches = to_device(torch.zeros(2), index), [], [torch.ones(2)] * 6
    for batch in prefetch(batches, index) if marked_by == "prefetch" else to_device(batches, index):
        total = total * batch + batch
        sizes.append(torch_xla._XLAC._get_xla_tensors_text([total]).count("\n"))
        if marked_by == "mark_step":
            device_manager.mark_step()
    assert (sizes[-1] > sizes[1]) == (marked_by == "nothing")


def test_a_step_ends_after_refresh_on_a_device_that_was_only_named(torch_xla, monkeypatch):
    monkeypatch.delenv("PLACEMENT_BACKEND")
    manager = DeviceManager()
    pending = manager.move_tensor_to_device(torch.ones(2), "xla:1").exp()
    manager.refresh()
    manager.mark_step()
    assert "aten::exp" not in torch_xla._XLAC._get_xla_tensors_text([pending])


@pytest.mark.parametrize("index", [0, 1])
def test_manual_seed_repeats_dropout(index):
    def mask(seed):
        device_manager.manual_seed(seed)
        return nn.functional.dropout(to_device(torch.ones(256), index)).tolist()

    assert mask(1) == mask(1) != mask(2)


def test_the_training_example_matches_the_cpu():
    ours, cpus = (run("examples/train.py", "--steps", 10, "--device", d) for d in ("xla", "cpu"))
    assert "device xla:0" in ours and losses(ours) == pytest.approx(losses(cpus), abs=1e-4)


def test_a_checkpoint_from_xla_resumes_on_the_cpu(tmp_path):
    def train(checkpoint, steps, *options):
        return losses(
            run("examples/full_training.py", tmp_path / checkpoint, "--steps", steps, *options)
        )

    resumed = train("moved", 3) + train("moved", 4, "--device", "cpu", "--no-compile")
    assert resumed == pytest.approx(train("stayed", 4), rel=0.02)  # but for the device's noise


def test_the_doctor_computes_there():
    assert "xla:1 (cpu) computes" in run("-m", "placement", "doctor")


def test_a_resumed_run_is_exactly_one_that_never_stopped(tmp_path):
    def train(file, steps):
        return run("-m", "tests.manager.llama", tmp_path / file, steps, "bfloat16")

    assert train("stopped", 3) + train("stopped", 6) == train("whole", 6)


def test_code_for_cuda_passes_its_tests_under_placement_run():
    run(*RUN, "-m", "pytest", "-q", FOR_CUDA, REAL_DEVICE_TYPE="xla")


def test_a_loop_for_cuda_compiles_no_new_graph_after_its_first_steps(tmp_path):
    code = """
        import torch
        from torch_xla.debug import metrics

        weight, x = torch.ones(4, device="cuda", requires_grad=True), torch.ones(4).cuda()
        for optimizer in (torch.optim.SGD([weight], lr=0.01), None):
            counts = []
            for step in range(8):
                (weight * x).square().sum().backward()
                optimizer.step() if optimizer else weight.data.sub_(weight.grad, alpha=0.01)
                counts.append(metrics.counter_value("CachedCompile") or 0)
            print(counts[-1] - counts[-5])
    """
    assert Project(tmp_path).lines(code, backend="xla") == ["4", "4"]
