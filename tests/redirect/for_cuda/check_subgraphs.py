import functools

import numpy
import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.while_loop import while_loop
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from truth import KIND

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.skipif(KIND == "xla", reason="it has no storages, and its own compiler"),
]
aten = torch.ops.aten
region = getattr(torch.compiler, "nested_compile_region", lambda function: function)


def needs_torch(version, reason):
    return pytest.mark.skipif(torch.__version__ < version, reason=reason)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.ones(1).cuda()  # until then, every tensor counts as the host's
    torch.compiler.reset()


def compiled(function, backend="eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def sides(tensors):
    return ["cuda" if each.is_cuda else "cpu" for each in tensors]


def doubled(first, second):
    return first * 2, second * 2


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, first, second):
        context.save_for_backward(second + 1)
        return doubled(first, second)

    @staticmethod
    def backward(context, first, second):
        return first * 2, second * context.saved_tensors[0]


class Downloaded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.cpu() * 2

    @staticmethod
    def backward(context, gradient):
        return gradient.cuda()


def in_a_function(host, card):
    return Doubled.apply(host, card)


def alone_in_a_function(host, card):
    return Downloaded.apply(card), card


def in_a_checkpoint(host, card):
    return checkpoint(doubled, host + 1, card + 1, use_reentrant=False)


def in_two_checkpoints(host, card):
    return checkpoint(in_a_checkpoint, host + 1, card + 1, use_reentrant=False)


def in_a_branch(host, card):
    return torch.cond(card.sum() > 0, lambda: doubled(host, card), lambda: (-host, -card), ())


def in_a_loop(host, card):
    def step(count, first, second):
        return count + 1, first * 2, second.to(first.device).to(second.device) * 2

    start = torch.tensor(0), host.detach(), card.detach()
    return while_loop(lambda count, *_: count < 2, step, start)[1:]


def in_a_map(host, card):
    return map_rows(lambda row: doubled(row, card), host)


def in_a_scan(host, card):
    start, rows = host[0].detach().clone(), card.detach()
    return torch._higher_order_ops.scan(lambda x, row: doubled(x, row), start, rows)  # noqa: SLF001


@pytest.mark.parametrize(
    "step",
    [
        in_a_function,
        alone_in_a_function,
        in_two_checkpoints,
        in_a_branch,
        in_a_loop,
        in_a_map,
        pytest.param(in_a_scan, marks=needs_torch("2.9", "it has no scan")),
    ],
)
def test_each_result_of_a_subgraph_has_its_own_side(step):
    def step_and_look(host, card):
        results = step(host, card)
        return results, sides(results)

    inputs = [torch.ones(2, 2, device=each, requires_grad=True) for each in ("cpu", "cuda")]
    results, seen_inside = compiled(step_and_look)(*inputs)
    assert sides(results) == seen_inside == ["cpu", "cuda"]


@region
def zeros_beside(x):
    return torch.zeros(1, device=x.device)


@region
def doubled_weight(layer):
    return layer.weight * 2


@region
def adds_on_the_card(x):
    return x.cuda().add_(1) * 2


@pytest.mark.skipif(torch.__version__.startswith("2.8"), reason="its regions cannot write")
def test_a_region_is_not_reused_for_the_other_side():
    devices = ["cuda", "cpu", "cuda"]
    tensors = [torch.zeros(1, device=each) for each in devices]
    assert sides(compiled(lambda: [zeros_beside(x + 1) for x in tensors])()) == devices
    with torch.no_grad():
        compiled(lambda: [adds_on_the_card(x) for x in tensors])()
    assert [each.item() for each in tensors] == [1, 0, 1]


@pytest.mark.skipif("2.5" <= torch.__version__ < "2.7", reason="it misses changes to a weight")
def test_a_region_follows_the_layers_that_it_reads():
    layers = [nn.Linear(1, 1).cuda(), nn.Linear(1, 1), nn.Linear(1, 1).cuda()]
    step = compiled(lambda: [doubled_weight(each) for each in layers])
    assert sides(step()) == ["cuda", "cpu", "cuda"]
    layers[2].cpu()
    assert sides(step()) == ["cuda", "cpu", "cpu"]


@needs_torch("2.9", "it has no regions")
def test_a_region_is_reused_for_the_same_side():
    graphs, x = [], torch.ones(1).cuda()
    step = compiled(
        lambda: [zeros_beside(x + n) for n in range(3)], lambda g, _: graphs.append(g) or g
    )
    step()
    assert len(list(graphs[0].children())) == 1


@pytest.mark.parametrize(
    "move",
    [
        lambda x, other: aten.to.device(x, other.device, x.dtype),
        lambda x, other: aten.to.dtype_layout(x, layout=x.layout, device=other.device),
        lambda x, other: aten.to.other(x, other),
        lambda x, other: x.type_as(other=other),
    ],
)
def test_an_operator_copies_only_between_sides(move):
    host, card = torch.ones(1), torch.ones(1).cuda()
    pairs = [(host, card), (card, host), (card, card), (host, host)]
    results = compiled(lambda: [move(*pair) for pair in pairs])()
    assert sides(results) == ["cuda", "cpu", "cuda", "cpu"]
    is_shared = [x.data_ptr() == y.data_ptr() for x, (y, _) in zip(results, pairs, strict=True)]
    assert is_shared == [False, False, True, True]


def test_a_factory_that_is_given_a_tensor_goes_where_it_says():
    def step(x):
        on_host = torch.ones_like(x, device="cpu"), torch.as_tensor(x, device="cpu")
        return *on_host, x.new_ones(1, device="cpu"), x.cpu().new_ones(1, device=x.device)

    assert sides(compiled(step)(torch.ones(1).cuda())) == ["cpu", "cpu", "cpu", "cuda"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_packed_sequence_moves(device):
    packed = nn.utils.rnn.pack_sequence([torch.ones(2).cuda()])
    moved = torch.compile(lambda x: x.to(torch.device(device)), backend="eager")(packed)
    assert sides([moved.data, moved.batch_sizes]) == [device, "cpu"]
    assert (moved.data.data_ptr() == packed.data.data_ptr()) == (device == "cuda")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_state_that_a_compiled_step_makes_is_beside_its_parameter(device):
    weight = nn.Parameter(torch.ones(1, device=device))
    weight.sum().backward()
    optimizer = torch.optim.Adam([weight])
    torch.compile(optimizer.step, backend="eager")()
    state = optimizer.state[weight]
    assert sides([state["exp_avg"], state["exp_avg_sq"]]) == [device] * 2
    assert state["step"].item() == 1
    if KIND in ("cpu", "cuda"):  # for most other devices, torch keeps the count on the host
        assert sides([state["step"]]) == [device]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_that_are_made_while_compiling_have_their_side(device):
    @torch.compiler.assume_constant_result
    def constant():
        return torch.ones(1, device=device)

    layer, x = nn.LazyLinear(1).to(device), compiled(lambda: constant() * 2)()
    result = torch.compile(layer, backend="eager")(x)
    assert sides([x, layer.weight, result]) == [device] * 3


@pytest.mark.skipif(KIND not in ("cpu", "cuda"), reason="torch traces a half FFT only for CUDA")
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "step",
    [
        lambda x: torch.fft.irfft(torch.fft.rfft(x)),
        lambda x: functional.avg_pool3d(x, 2),
    ],
)
def test_half_precision_that_only_cuda_has_kernels_for(step):
    x = torch.arange(8, device="cuda").reshape(1, 2, 2, 2).half()
    result = compiled(step, "aot_eager")(x)
    assert (result.is_cuda, result.dtype) == (True, torch.half)
    assert result.tolist() == step(x.float()).tolist()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_draw_in_a_checkpoint_uses_its_own_sides_generator(device):
    def noisy(x):
        return x * torch.rand(2, device=device)

    step = compiled(lambda x: checkpoint(noisy, x, use_reentrant=False))
    x, results = torch.ones(2, device=device, requires_grad=True), []
    for each in (step, step, noisy):
        torch.manual_seed(0), torch.cuda.manual_seed(1)
        results.append(each(x).tolist())
    assert results[1] == results[2]


@pytest.mark.skipif(KIND == "sim", reason="torch cannot repeat a plug-in device's draws")
def test_a_checkpoint_that_draws_on_both_sides_has_the_right_gradients():
    def noisy(x, y):
        return x * torch.rand(8, device="cuda"), y * torch.rand(8)

    step = compiled(lambda *both: checkpoint(noisy, *both, use_reentrant=False), "aot_eager")
    inputs = [torch.ones(8, device=each, requires_grad=True) for each in ("cuda", "cpu")]
    results = step(*inputs)
    gradients = torch.autograd.grad([each.sum() for each in results], inputs)
    assert [each.tolist() for each in gradients] == [each.tolist() for each in results]
    assert [each.is_cuda for each in results] == [True, False]


def test_atens_to_is_read_from_its_namespace():
    step = compiled(lambda x, y: torch.ops.aten.to(x, y.device, torch.half))
    assert step(torch.ones(2), torch.ones(2).cuda()).is_cuda


def test_the_devices_autocast_leaves_a_compiled_host_gradient_alone():
    x, y = (torch.full((2, 2), 1.001, device=each, requires_grad=True) for each in ("cuda", "cpu"))
    with torch.autocast("cuda", torch.bfloat16):
        _, product = compiled(lambda x, y: (x @ x, y @ y), "aot_eager")(x, y)
    assert torch.autograd.grad(product.sum(), y)[0][0, 0].item() == pytest.approx(4.004)


@pytest.mark.skipif(torch.__version__.startswith("2.7"), reason="it draws in the forward pass")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_draw_in_a_compiled_backward_uses_its_own_sides_generator(device):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return gradient + torch.rand(2, device=device).cuda()

    def states():
        return torch.get_rng_state(), torch.cuda.get_rng_state()

    x = torch.ones(2, device="cuda", requires_grad=True)
    result = compiled(lambda x: Noisy.apply(x), "aot_eager")(x)
    before = states()
    result.sum().backward()
    assert list(map(torch.equal, before, states())) == [device != "cpu", device == "cpu"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_histogram_takes_integers_as_transformers_experts_need(is_compiled):
    def count(ids):
        return torch.histc(ids, bins=3, min=0, max=2)

    ids = torch.tensor([0, 2, 2, 1, 2, 3], dtype=torch.int32).cuda()
    counts = (compiled(count) if is_compiled else count)(ids)
    assert (counts.is_cuda, counts.dtype, counts.tolist()) == (True, torch.int32, [1, 1, 3])


@pytest.mark.skipif(KIND != "cpu", reason="a vendor has its own kernels")
def test_the_cpu_takes_the_other_dtypes_that_cuda_does():
    flags, numbers = torch.eye(2).bool().cuda(), torch.tensor([1j, 3j, torch.nan]).cuda()
    found = flags.abs().tolist(), flags.trace().item(), numbers.nansum(), numbers.nanmean(0)
    assert found == (flags.tolist(), 2, 4j, 2j)
    counts = torch.zeros(2, dtype=torch.int64).cuda()
    torch.ops.aten.histc.out(torch.arange(4).cuda(), 2, 0, 3, out=counts)
    assert counts.tolist() == [2, 2]


on_cpu_or_cuda = pytest.mark.skipif(KIND not in ("cpu", "cuda"), reason="it has its own kernels")


@on_cpu_or_cuda
@needs_torch("2.9", "its products have no out_dtype")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_product_has_an_out_dtype(is_compiled):
    def multiply(x):
        return torch.mm(x, x.T, out_dtype=torch.float32)

    x = torch.tensor([[16, 1]], dtype=torch.bfloat16).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        product = (torch.compile(multiply) if is_compiled else multiply)(x)
    assert (product.is_cuda, product.dtype, product.item()) == (True, torch.float32, 257)


@on_cpu_or_cuda
@needs_torch("2.6", "it has no FlexAttention on the CPU")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention_has_gradients_and_a_log_sum_exp(is_compiled):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    x = torch.arange(128.0).sin().view(1, 1, 8, 16).cuda().requires_grad_()
    slope = torch.full((1,), 0.5, device="cuda")
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, device="cuda")
    attend = torch.compile(flex_attention) if is_compiled else flex_attention
    found, sums = attend(x, x, x, lambda s, b, h, q, k: s * slope[h], mask, return_lse=True)
    scores = x @ x.mT / 8 + torch.full((8, 8), -torch.inf, device="cuda").triu(1)
    expected = scores.softmax(-1) @ x
    gradients = [torch.autograd.grad(each.square().sum(), x) for each in (found, expected)]
    torch.testing.assert_close((found, sums), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(*gradients)


@on_cpu_or_cuda
@needs_torch("2.6", "it has no FlexAttention on the CPU")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [lambda f: f, functools.cache, compiled])
def test_a_block_mask_is_on_the_card_by_default(wrap):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    x, first = torch.ones(1, 1, 8, 16).cuda(), torch.tensor(0).cuda()
    mask = wrap(create_block_mask)(lambda b, h, q, k: q + first >= k, None, None, 8, 8)
    assert sides([mask.kv_indices, flex_attention(x, x, x, block_mask=mask)]) == ["cuda"] * 2
    if KIND == "cpu":  # as under plain python
        assert flex_attention(*[x.cpu()] * 3, block_mask=mask).equal(x.cpu())


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x - 0.5 * numpy.log(2 * numpy.pi),
        lambda x: numpy.sqrt(2 / numpy.pi) * x,
        lambda x: x * (1 / numpy.sqrt(4)),
    ],
)
def test_compiled_code_computes_with_numpy(step):
    x = torch.ones(2).cuda()
    result = torch.compile(step, backend="eager")(x)
    assert (result.is_cuda, result.tolist()) == (True, pytest.approx(step(x).tolist()))


@on_cpu_or_cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_parameter_that_compiled_code_makes_is_where_its_data_is(device):
    step = torch.compile(lambda x: nn.Parameter(x) + 1, backend="eager")
    assert step(torch.ones(1).cuda().to(device)).device.type == device


def test_compiled_code_uploads_a_copy_of_an_array():
    array = numpy.zeros(2, dtype="float32")
    result = compiled(lambda given: torch.as_tensor(given, device="cuda").add_(1))(array)
    assert (result.is_cuda, result.tolist(), array.tolist()) == (True, [1, 1], [0, 0])


@needs_torch("2.9", "its compiler cannot")
def test_compiled_code_compares_a_tensor_with_none():
    step = compiled(lambda x: x + 1 if x != None else x)  # noqa: E711
    assert step(torch.ones(1).cuda()).item() == 2


@pytest.mark.parametrize("is_cast", [False, True])
def test_an_ordinary_call_is_traced_as_under_plain_python(is_cast):
    graphs, x = [], torch.ones(2, 2).cuda()
    step = compiled(lambda: functional.gelu(x @ x).sin() + 1, lambda g, _: graphs.append(g) or g)
    with torch.autocast("cuda", torch.bfloat16, enabled=is_cast):
        step()
    calls = [node for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert [node.stack_trace.count('File "') for node in calls] == [1] * 4


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_compiled_new_tensor_is_beside_its_source(device):
    step = compiled(lambda x: x.new_tensor([1.0, 2.0]) * 2, "aot_eager")
    assert sides([step(torch.ones(1, device=device))]) == [device]


def test_compiled_autocast_leaves_host_tensors_alone_in_a_list_or_by_keyword():
    def step(x, y):
        with torch.autocast("cuda", torch.float16):
            return x @ x, torch.linalg.multi_dot([y, y, y]), functional.linear(input=y, weight=y)

    results = compiled(step, "aot_eager")(torch.ones(2, 2).cuda(), torch.ones(2, 2))
    assert [each.dtype for each in results] == [torch.float16, torch.float32, torch.float32]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("is_a_block", [False, True])
def test_compiled_factories_follow_the_default_device(backend, is_a_block):
    if KIND != "cpu" and torch.__version__ < "2.13":
        pytest.skip("its compiler misses some")

    def step():
        return (
            torch.eye(2),
            torch.randn(2, device=None),
            torch.tensor(1.0),
            torch.rand(2, device="cpu"),
        )

    if is_a_block:
        with torch.device("cuda"):
            results = compiled(step, backend)()
    else:
        torch.set_default_device("cuda")
        try:
            results = compiled(step, backend)()
        finally:
            torch.set_default_device(None)
    assert sides(results) == ["cuda", "cuda", "cuda", "cpu"]
