import functools

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from truth import card, not_on, place_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
HOST_TENSOR, DEVICE = torch.ones(2, 2), torch.device("cuda")
SEES_THROUGH_CACHES = torch.__version__ >= "2.9"


def helper(x, scale=1, **options):
    return x * scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.device, self.type = nn.Linear(2, 2), "cuda", "block"

    def forward(self, x, **options):
        return self.layer(x.to(self.device))


class Outer(Block):
    def forward(self, x, **options):
        return super().forward(x, **options) * (self.type == str(options["name"]))


def with_autocast(x):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        half = x @ x
        with torch.cuda.amp.autocast(enabled=False):
            return half, x @ x


def aliased(x, context=torch.cuda.amp.autocast):
    with context():
        return x @ x


STEPS = [
    lambda x: x + HOST_TENSOR.cuda(),
    lambda x: x + HOST_TENSOR.to("cuda:0", non_blocking=True),
    lambda x: x + HOST_TENSOR.to(0),
    lambda x: x + HOST_TENSOR.to(DEVICE),
    lambda x: x + HOST_TENSOR.to(x.device, x.dtype),
    lambda x: x + HOST_TENSOR.to(x),
    lambda x: x + torch.ones(2, device="cuda"),
    lambda x: x + torch.arange(2, device=x.device),
    lambda x: x + torch.ones(2, device=torch.device("cuda", torch.cuda.current_device())),
    lambda x: x + x.new_ones(2, device="cuda"),
    lambda x: x + (1 if x.is_cuda and x.device.type == "cuda" else 5),
    lambda x: x + (1 if torch.cuda.is_available() and "cuda" in str(x.device) else 5),
    lambda x: x + x.get_device() + x.device.index,
    lambda x: x.cpu().sum().cuda(),
    lambda x: helper(x, **{"scale": 2, "device": "cuda"}),  # noqa: PIE804
    lambda x: helper(x, device=x.device),
    lambda x: with_autocast(x)[0],
    lambda x: with_autocast(x)[1],
    aliased,
    lambda x: (1 - x) ** 2 // 1,
    lambda x: x.unflatten(0, (1, 2)),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("step", STEPS)
def test_compiled_code_has_no_graph_break(step):
    x = torch.ones(2, 2).cuda()
    result, expected = torch.compile(step, fullgraph=True, backend="eager")(x), step(x)
    assert place_of(result) == card()
    assert result.dtype == expected.dtype
    assert result.tolist() == expected.tolist()


def test_a_compiled_model_is_compiled_once():
    model, graphs = Outer().cuda(), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    results = [compiled(HOST_TENSOR, name="block") for _ in range(3)]
    assert results[-1].tolist() == model(HOST_TENSOR, name="block").tolist()
    assert len(graphs) == 1


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its compiler fails on a NamedTuple's to")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchs_own_compiled_moves_go_where_they_say(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    weight.sum().backward()
    norm = torch.compile(lambda: nn.utils.clip_grad_norm_([weight], 1), backend="eager")()
    assert norm.is_cuda == (device == "cuda")
    packed = nn.utils.rnn.PackedSequence(HOST_TENSOR.cuda(), torch.tensor([1, 1]))
    move = torch.compile(lambda x, to: x.to(to).data, backend="eager")
    assert move(packed, torch.device(device)).is_cuda == (device == "cuda")


def test_a_compiled_move_copies():
    tensor = torch.ones(2)
    torch.compile(lambda x: x.cuda().zero_(), backend="eager")(tensor)
    assert tensor.tolist() == [1, 1]


def doubled_in_a_checkpoint(host, card):
    return checkpoint(lambda x, y: (x * 2, y * 2), host + 1, card + 1, use_reentrant=False)


@pytest.mark.parametrize(
    "step",
    [
        lambda host, card: torch._foreach_add([host, card], 1),  # noqa: SLF001
        doubled_in_a_checkpoint,
        lambda host, card: checkpoint(lambda x: (x.cpu(), x * 2), card, use_reentrant=False),
        lambda host, card: checkpoint(doubled_in_a_checkpoint, host, card, use_reentrant=False),
        lambda host, card: torch._foreach_add([host, host.sum()], [host, card.sum()]),  # noqa: SLF001
    ],
)
def test_each_result_of_a_compiled_call_has_its_own_side(step):
    results = torch.compile(step, backend="eager")(HOST_TENSOR, HOST_TENSOR.cuda())
    assert [each.is_cuda for each in results] == [False, True]


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.device = nn.Linear(2, 2), "cuda"

    def forward(self, x):
        return self.layer(x.to(self.device))


def test_a_symbolic_trace():
    traced = torch.fx.symbolic_trace(Scriptable().cuda())
    assert place_of(traced(HOST_TENSOR)) == card()


@pytest.mark.parametrize("part", [lambda state: state, lambda state: state[:]])
def test_compiled_code_does_not_copy_what_is_on_the_card(part):
    state = torch.zeros(2, device="cuda")
    step = torch.compile(
        lambda x: part(state).to(x.device).add_(x), backend="eager", fullgraph=True
    )
    step(torch.ones(2).cuda())
    assert state.tolist() == [1, 1]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_attention_with_only_one_of_cudas_kernels(is_compiled):
    def attend(x):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    attend = torch.compile(attend, backend="eager") if is_compiled else attend
    assert attend(torch.ones(1, 1, 8, 8, device="cuda")).mean().item() == 1


@not_on("xla", "TorchScript cannot take its weights")
def test_torchs_transformer_is_scripted_and_compiled():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8).cuda().eval(), torch.ones(2, 1, 4).cuda()
    for compiled in (
        torch.jit.script(layer),
        torch.compile(layer, backend="eager", fullgraph=True),
    ):
        torch.testing.assert_close(compiled(x), layer(x))


def dynamo_setting(name, value):
    config = pytest.importorskip("torch._dynamo.config")
    return config.patch({name: value} if hasattr(config, name) else {})


def test_a_parameter_that_compiled_code_makes_can_be_moved():
    def upload(x):
        made = nn.Parameter(x * 2)
        return made.cuda() + 1, made.device.type

    with dynamo_setting("graph_break_on_nn_param_ctor", False):
        moved, kind = torch.compile(upload, backend="aot_eager")(torch.ones(2))
    assert (moved.is_cuda, moved.tolist(), kind) == (True, [3, 3], "cpu")


def test_compiled_code_returns_a_float_that_varies():
    scale = torch.compile(lambda x, by: (x * by, by * 2), backend="eager", dynamic=True)
    assert [scale(torch.ones(1).cuda(), by)[1] for by in (1.5, 2.5)] == [3, 5]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="an older Dynamo breaks the graph")
def test_compiled_code_asks_for_the_devices_properties():
    def add_major(x):
        return x + torch.cuda.get_device_properties(x.device).major

    result = torch.compile(add_major, backend="eager", fullgraph=True)(torch.zeros(1).cuda())
    assert result.item() == torch.cuda.get_device_capability()[0]
    ask = torch.compile(lambda x: (x + 1, torch.cuda.get_device_properties(0)), backend="eager")
    assert str(ask(result)[1].uuid) == str(torch.cuda.get_device_properties(0).uuid)


@functools.lru_cache
def cached_ones(count, device):
    return torch.ones(count, device=device)


@pytest.mark.filterwarnings("ignore:.*lru_cache")
def test_a_device_goes_to_a_container_or_a_cached_function_with_no_graph_break():
    def add(x):
        seen, scales = [], {"cuda": 2}
        seen.append(x.device)
        cached = cached_ones(1, x.device) if SEES_THROUGH_CACHES else 1
        return x + cached + len(seen) + scales.get("cuda")

    assert torch.compile(add, backend="eager", fullgraph=True)(torch.zeros(1).cuda()).item() == 4


def test_a_nested_graph_break_keeps_a_slice():
    tail = torch.compile(lambda x, start: x[start:] + 1, backend="eager")
    with dynamo_setting("nested_graph_breaks", True):
        assert tail(torch.ones(3).cuda(), torch.tensor(1)).tolist() == [2, 2]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="an older Dynamo breaks the graph")
def test_compiled_code_registers_a_hook_with_no_graph_break():
    def double(leaf):
        leaf.register_post_accumulate_grad_hook(triple_the_gradient)
        return leaf * 2

    leaf = torch.ones(1).cuda().requires_grad_()
    torch.compile(double, backend="eager", fullgraph=True)(leaf).sum().backward()
    assert leaf.grad.item() == 6


def triple_the_gradient(leaf):
    leaf.grad.mul_(3)
