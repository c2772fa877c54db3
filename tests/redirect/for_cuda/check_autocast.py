"""Autocast follows CUDA's lists on the card, and the CPU's on the host."""

import pytest
import torch
from torch.nn import functional
from truth import KIND, not_on

pytestmark = not_on("xla", "it has lists of its own")
HALF, FLOAT = torch.bfloat16, torch.float32
# What each gives for tensors in half precision and float32: under CUDA's autocast, and the CPU's.
RESULTS = [
    (lambda h, f: f @ f, HALF, HALF),
    (lambda h, f: torch.mv(f, f[0]), HALF, FLOAT),
    (lambda h, f: torch.einsum("ij,ij->ij", f, f), HALF, FLOAT),
    (lambda h, f: h.sum(), FLOAT, HALF),
    (lambda h, f: h.sum(0, dtype=HALF), HALF, HALF),
    (lambda h, f: h.softmax(0), FLOAT, HALF),
    (lambda h, f: functional.softmax(h, 0, dtype=HALF), HALF, HALF),
    (lambda h, f: h.long().sum(), torch.int64, torch.int64),
    (lambda h, f: h.double().exp(), torch.float64, torch.float64),
    (lambda h, f: h**2, FLOAT, HALF),
    (lambda h, f: 1 / h, FLOAT, HALF),
    (lambda h, f: h.norm(), FLOAT, HALF),
    (lambda h, f: h.mean(), HALF, HALF),
    (lambda h, f: functional.normalize(h), FLOAT, HALF),
    (lambda h, f: functional.layer_norm(h, [2]), FLOAT, HALF),
    (lambda h, f: functional.interpolate(h[None], scale_factor=2), FLOAT, HALF),
    (lambda h, f: functional.pad(h[None], (1, 1), "reflect"), HALF, FLOAT),
    (lambda h, f: functional.cross_entropy(h, h[0].long()), FLOAT, FLOAT),
    (lambda h, f: torch.addcmul(h, h, h), HALF, HALF),
    (lambda h, f: h.scatter_add(0, h.long(), h), HALF, HALF),
]


def tensors(device):
    return torch.ones(2, 2, dtype=HALF, device=device), torch.ones(2, 2, device=device)


@pytest.mark.parametrize(("work", "on_the_card", "on_the_host"), RESULTS)
def test_each_side_has_its_own_lists(work, on_the_card, on_the_host):
    untouched = work(*tensors("cpu")).dtype
    with torch.autocast("cuda", HALF):
        assert work(*tensors("cuda")).dtype == on_the_card
        assert work(*tensors("cpu")).dtype == untouched
    with torch.autocast("cpu"):
        assert work(*tensors("cuda")).dtype == untouched
        assert work(*tensors("cpu")).dtype == on_the_host


def test_mixed_dtypes_are_promoted():
    half, full = tensors("cuda")
    with torch.autocast("cuda", HALF):
        assert torch.dot(half[0], full[0]).dtype == FLOAT
        assert half.index_put((half[0].long(),), full).dtype == FLOAT


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_two_are_turned_on_and_off_apart(is_compiled):
    def dtypes(on_host, on_card):
        with torch.autocast("cuda", torch.float16):
            alone = on_host @ on_host, (on_card @ on_card).sum()
            with torch.autocast("cpu"):
                both = on_host @ on_host, on_card @ on_card
                with torch.autocast("cpu", enabled=False):
                    return *alone, *both, on_host @ on_host, on_card @ on_card

    torch.compiler.reset()
    run = torch.compile(dtypes, backend="aot_eager", fullgraph=True) if is_compiled else dtypes
    found = [each.dtype for each in run(tensors("cpu")[1], tensors("cuda")[1])]
    assert found == [FLOAT, FLOAT, HALF, torch.float16, FLOAT, torch.float16]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "work",
    [
        lambda x: functional.linear(x, x[0, 0], x[0, 0, 0]),
        lambda x: x @ x,
        lambda x: functional.conv2d(x, x[..., :3, :3], x[0, 0, 0, :2]),
        lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
)
def test_products_in_half_precision_and_their_gradients(work, dtype):
    def results(x):
        result = work(x.requires_grad_())
        return result, torch.autograd.grad(result.sum(), x)[0]

    x = torch.rand(2, 2, 16, 16, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    expected = [each.to(dtype) for each in results(x.float())]
    torch.testing.assert_close(list(results(x)), expected, rtol=0.03, atol=0.03)
    with pytest.raises(RuntimeError):
        x[0, 0] @ x[0, 0].float()


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_trains_in_half_precision(kind):
    layer = kind(2, 2).cuda()
    with torch.autocast("cuda", torch.float16):
        result = layer(torch.ones(3, 1, 2, device="cuda"))[0]
    result.sum().backward()
    assert layer.weight_ih_l0.grad.dtype == FLOAT
    assert result.dtype == torch.float16 or KIND == "sim"


def test_an_operator_that_only_a_gpu_has_in_half_precision():
    pooled = functional.avg_pool3d(torch.ones(1, 2, 2, 2, dtype=HALF, device="cuda"), 2)
    assert (pooled.dtype, pooled.item()) == (HALF, 1)


def test_compiled_code_on_the_host_follows_the_hosts_lists():
    on_host, on_card = tensors("cpu")[0], tensors("cuda")[0]
    with torch.autocast("cuda", HALF):
        assert on_card.exp().dtype == FLOAT
    with torch.autocast("cpu"):
        assert torch.compile(lambda x: x.exp(), backend="aot_eager")(on_host).dtype == HALF


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_custom_function_casts_only_the_inputs_on_its_own_device(kind):
    class Both(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=kind, cast_inputs=FLOAT)
        def forward(ctx, on_host, on_card):
            return on_host * 1, on_card * 1

    with torch.autocast(kind, HALF):
        results = Both.apply(tensors("cpu")[0], tensors("cuda")[0])
    assert [each.dtype for each in results] == ([FLOAT, HALF] if kind == "cpu" else [HALF, FLOAT])


@pytest.mark.skipif(KIND != "cpu", reason="the simulator has no such kernel")
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_fourier_transform_stays_in_half_precision():
    x = torch.arange(4.0, device="cuda").half()
    spectrum = torch.fft.rfft(x)
    assert spectrum.dtype == torch.complex32
    torch.testing.assert_close(torch.fft.irfft(spectrum), x)


@pytest.mark.skipif(KIND not in ("cpu", "sim", "cuda"), reason="a vendor has its own kernels")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_grid_is_sampled_at_float32_positions(dtype):
    torch.manual_seed(0)
    image, grid = torch.rand(1, 1, 300, 300).to(dtype), torch.rand(1, 9, 9, 2).to(dtype)
    expected = functional.grid_sample(image.float(), grid.float(), align_corners=False)
    found = functional.grid_sample(image.cuda().requires_grad_(), grid.cuda(), align_corners=False)
    functional.smooth_l1_loss(found, found.detach() * 2).backward()
    assert torch.equal(found.cpu(), expected.to(dtype))


@pytest.mark.skipif(KIND != "cpu", reason="a vendor has its own kernels")
def test_attention_takes_an_undefined_gradient_once_half_precision_is_in_use():
    torch.ones(8, 8).cuda().half() @ torch.ones(8, 8).cuda().half()
    query = torch.rand(1, 1, 2, 2, dtype=torch.float64).cuda().requires_grad_()
    assert torch.autograd.gradcheck(functional.scaled_dot_product_attention, [query] * 3)


@pytest.mark.skipif(KIND not in ("cpu", "sim", "cuda"), reason="a vendor has its own kernels")
def test_an_exponential_draw_is_never_zero():
    torch.manual_seed(0)
    assert torch.empty(1000, dtype=torch.float16).cuda().exponential_(1e6).min() > 0
    assert torch.empty(1000, dtype=torch.float16).exponential_(1e6).min() == 0  # the host's may be
