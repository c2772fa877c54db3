"""A program may replace torch's functions, or offer its own to `__torch_function__`."""

import importlib

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_unary
from truth import not_on

on_each_side = pytest.mark.parametrize("device", ["cpu", "cuda"])


@pytest.fixture
def doubled(monkeypatch):
    def wrap(home, name):
        original = getattr(home, name)
        monkeypatch.setattr(home, name, lambda *given, **named: original(*given, **named) * 2)

    return wrap


@on_each_side
@pytest.mark.parametrize(
    ("home", "name", "use"),
    [
        (functional, "relu", lambda x: functional.relu(x)),
        (functional, "softmax", lambda x: nn.Softmax(-1)(x)),
        (functional, "max_pool1d", lambda x: functional.max_pool1d(x, 2)),
        (nn.init, "constant_", lambda x: nn.init.constant_(x, 3)),
        (torch.functional, "einsum", lambda x: torch.functional.einsum("abc->a", x)),
        (torch._C._nn, "gelu", lambda x: torch._C._nn.gelu(x)),
        (Tensor, "add", lambda x: (x + 1).add(1)),
        (Tensor, "norm", lambda x: x.norm()),
        (Tensor, "to", lambda x: x.to("cuda")),
        (Tensor, "cuda", lambda x: x.cuda()),
        (Tensor, "cpu", lambda x: x.cpu()),
    ],
)
def test_a_wrapper_runs_once(home, name, use, device, doubled):
    plain = use(torch.ones(1, 2, 2, device=device))
    tensor = torch.ones(1, 2, 2, device=device)
    doubled(home, name)
    wrapped = use(tensor)
    assert (wrapped.is_cuda, bool((wrapped == plain * 2).all())) == (plain.is_cuda, True)


@on_each_side
def test_a_wrapper_of_backward_or_of_a_property_runs_once(device, monkeypatch):
    backward, transposed = Tensor.backward, Tensor.T
    monkeypatch.setattr(Tensor, "backward", lambda loss, **named: backward(loss * 2, **named))
    monkeypatch.setattr(Tensor, "T", property(lambda x: transposed.__get__(x) * 3))
    leaf = torch.ones(1, 1, device=device, requires_grad=True)
    leaf.T.sum().backward()
    assert leaf.grad.item() == 6


def test_a_program_may_keep_its_tensors_on_the_host(monkeypatch):
    monkeypatch.setattr(Tensor, "cuda", lambda tensor, *_: tensor)
    assert not torch.ones(1).cuda().is_cuda
    assert not nn.Linear(1, 1).cuda().weight.is_cuda


def test_moves_compile_after_the_program_has_put_to_back(monkeypatch):
    original = Tensor.to
    monkeypatch.setattr(Tensor, "to", original)
    assert torch.compile(lambda x: x.to("cuda") + 1, backend="eager")(torch.ones(1)).is_cuda


def download_and_add(tensor, amount=1):
    if has_torch_function((tensor,)) or has_torch_function_unary(tensor):
        return handle_torch_function(download_and_add, (tensor,), tensor)  # as copies of torch's do
    return tensor.cpu().add_(amount)


def test_a_plain_tensor_has_no_override():
    result = download_and_add(tensor := torch.ones(1).cuda(), 2)
    assert (result.is_cuda, result.item(), tensor.item()) == (False, 3, 1)


def test_an_override_that_declines_is_asked_once():
    asked = []

    class Declining:
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            asked.append(function)
            return NotImplemented

        def __radd__(self, other):
            return "reflected"

    with pytest.raises(TypeError):
        torch.add(Declining(), torch.ones(1))
    assert asked == [torch.add]
    assert torch.ones(1) + Declining() == "reflected"


@on_each_side
@pytest.mark.filterwarnings("ignore:.*chain_matmul")
def test_no_argument_is_lost_on_the_way_to_a_function_mode(device):
    ones, out = torch.ones(2, 2, device=device), torch.zeros(2, 2, device=device)
    torch.chain_matmul(ones, ones, out=out)
    assert out.sum() == 8
    if torch.__version__ >= "2.6":
        assert functional.l1_loss(out, ones, reduction="sum", weight=ones * 3) == 12


@pytest.mark.skipif(torch.__version__ < "2.6", reason="l1_loss has no weight")
@not_on("xla", "it has no graphs")
def test_a_captured_graph_runs_a_wrapper_once_and_loses_no_argument(doubled):
    ones, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    doubled(functional, "relu")
    with torch.cuda.graph(graph):
        loss = functional.l1_loss(functional.relu(ones), ones, reduction="sum", weight=ones * 3)
    graph.replay()
    assert loss == 6


def test_a_saved_function_is_itself_after_another_of_torchs_has_taken_its_name(monkeypatch):
    relu, numbers = functional.relu, torch.tensor([-1.0, 1.0]).cuda()
    for other in (functional.gelu, functional.silu):
        other(numbers)
        monkeypatch.setattr(functional, "relu", other)
        assert relu(numbers).tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore")
def test_torch_can_script_its_own_functions_that_we_have_patched():
    assert importlib.import_module("torch.distributed.optim").ZeroRedundancyOptimizer
