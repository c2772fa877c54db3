"""torchvulkan over Mesa's software driver, where kernels really run. Run by `make test-vendors`."""

import pytest
import torch
from torch import nn

from placement import device_manager
from tests.compare.watching import TRAINING, faulty_operators
from tests.project import Project
from tests.support import losses
from tests.vendors import contract

pytestmark = pytest.mark.stack

FOR_CUDA = """
    import torch
    from torch import nn

    assert torch.cuda.is_available()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    model.cuda()
    tokens = torch.arange(5, device="cuda")
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens), tokens.flip(0))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.5f}")
    torch.cuda.synchronize()
    assert loss.is_cuda
    print(loss.device)
"""


def test_it_is_the_backend():
    assert device_manager.backend == "vulkan"
    assert "llvmpipe" in device_manager.info(0).name


def test_answers():
    contract.check_answers()


def test_moves():
    contract.check_moves()


def test_a_cuda_program_trains_as_on_the_cpu(tmp_path):
    project = Project(tmp_path)
    there, on_the_cpu = (project.lines(FOR_CUDA, backend=name) for name in ("vulkan", "cpu"))
    assert there[-1] == "vulkan:0"
    assert losses(str(there)) == pytest.approx(losses(str(on_the_cpu)), abs=1e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn_fails_after_plain_to(kind):
    rnn, inputs = kind(3, 2).to("vulkan"), torch.ones(4, 1, 3).to("vulkan")
    with pytest.raises(NotImplementedError, match="fused"):
        rnn(inputs)


def test_compare_finds_only_its_real_fault(tmp_path):
    program = f"""
        import runpy, torch
        runpy.run_path({str(TRAINING)!r})["train"](1)
        torch.tensor([0.126]).cuda().acos()
    """
    result = Project(tmp_path).run(program, "--compare", backend="vulkan")
    assert faulty_operators(result) == ["aten.acos.default"]
    assert torch.tensor([0.126], device="vulkan").acos().item() != pytest.approx(1.44446, abs=2e-5)
