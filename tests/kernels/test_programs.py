"""Kernel source against torch, on every device that runs it."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from placement.kernels import Program, kernel
from tests.kernels.kernel_source import new_program
from tests.support import needs_linux

pytestmark = needs_linux  # kernel source has been compiled nowhere else

PROGRAM = new_program()
in_one_graph = pytest.mark.skipif(torch.__version__ < "2.6", reason="a graph break there")


def test_a_vector_sum(compiling):
    a, b, total = torch.randn(3, 1000).to(compiling)
    PROGRAM["add"].prepare(1000)(a, b, total, 1000)
    assert total.equal(a + b)


def test_a_reduction_in_dynamic_shared_memory(compiling):
    x, sums = torch.randn(1000).to(compiling), torch.empty(8, device=compiling)
    PROGRAM["sum_blocks"](x, sums, 1000, grid=8, block=128, shared_bytes=4 * 128)
    assert_close(sums, functional.pad(x, (0, 24)).view(8, -1).sum(1))


def test_a_prepared_launch_takes_shared_memory(compiling):
    x, sums = torch.ones(256, device=compiling), torch.empty(2, device=compiling)
    PROGRAM["sum_blocks"].prepare(256, 128)(x, sums, 256, shared_bytes=4 * 128)
    assert sums.tolist() == [128, 128]
    PROGRAM["add"].prepare(2)(sums, sums, x, 2, shared_bytes=4)
    assert x[:3].tolist() == [256, 256, 1]


def test_a_kernels_own_limit(sim):
    assert PROGRAM["add"].max_threads_per_block(sim[1]) == 1024


@pytest.mark.parametrize("local_size", [(16, 16), None])
def test_a_tiled_matrix_product(local_size, compiling):
    a, b, product = torch.randn(37, 50), torch.randn(50, 21), torch.empty(37, 21, device=compiling)
    launch = PROGRAM["multiply"].prepare((21, 37), local_size)
    launch(a.to(compiling), b.to(compiling), product, 37, 50, 21)
    assert_close(product.cpu(), a @ b)


def test_a_histogram(compiling):
    data = torch.randint(256, (5000,), dtype=torch.uint8)
    counts = torch.zeros(256, dtype=torch.int32, device=compiling)
    PROGRAM["histogram"](data.to(compiling), counts, 5000, grid=3, block=96)
    assert counts.tolist() == data.bincount(minlength=256).tolist()


def test_a_filter_with_constant_taps(compiling):
    x, out = torch.randn(104), torch.empty(100, device=compiling)
    for taps in torch.randn(5, 2).t():
        PROGRAM.set_constant("taps", taps.to(compiling))
        PROGRAM["filter"].prepare(100)(x.to(compiling), out, 100)
        assert_close(out.cpu(), functional.conv1d(x[None], taps[None, None])[0])


def test_shuffles(compiling):
    x = torch.randint(99, (16, 8), dtype=torch.int32)
    sums, running, last = torch.empty(3, 16, 8, dtype=torch.int32, device=compiling)
    PROGRAM["shuffle"](x.to(compiling), sums, running, last, grid=2, block=64)
    assert sums.tolist() == x.sum(1, keepdim=True).expand(16, 8).tolist()
    assert running.tolist() == x.cumsum(1).tolist()
    assert last.tolist() == x[:, -1:].expand(16, 8).tolist()


def test_lanes_that_took_a_branch_are_waited_for(compiling):
    out = torch.empty(32, device=compiling)
    PROGRAM["rejoin"](out, grid=1, block=32, shared_bytes=128)
    assert out.tolist() == [2] * 32


def test_a_sum_by_warps(compiling):
    total = torch.zeros(1, device=compiling)
    PROGRAM["sum_warps"].prepare(700)(torch.arange(700.0).to(compiling), total, 700)
    assert total.item() == sum(range(700))


@pytest.mark.parametrize(
    ("name", "dtype"), [("scale<float>", torch.float32), (" scale< __half >", torch.float16)]
)
def test_a_templates_instances(name, dtype, compiling):
    x, out = torch.randn(2, 9).to(compiling, dtype)
    PROGRAM[name].prepare(9)(x, out, 3, 9)
    assert out.equal(x * 3)


def test_half_arithmetic(compiling):
    x, out = torch.randn(2, 32).to(compiling, torch.float16)
    PROGRAM["square_halves"](x, out, grid=1, block=32)
    assert_close(out, x * x + 1)


def test_vector_types(compiling):
    x = torch.arange(8.0).to(compiling)
    PROGRAM["swap_pairs"](x, grid=1, block=2)
    assert x.tolist() == [1, 0, 3, 2, 5, 4, 7, 6]


def test_each_number_arrives_in_its_parameters_type(compiling):
    out = torch.empty(6, dtype=torch.float64, device=compiling)
    given = [True, -128, np.int64(65535), -(2**40), np.float32(0.1), 0.1]
    PROGRAM["numbers"](out, *given, grid=np.int32(1), block=[1])
    assert out.tolist() == given


def test_names_in_a_namespace(compiling):
    out = torch.empty(1, dtype=torch.int32, device=compiling)
    PROGRAM.set_constant("outer::second", torch.tensor(4, dtype=torch.int32, device=compiling))
    PROGRAM["outer::read"](out, grid=1, block=1)
    assert out.item() == 7


def test_defines_and_fast_math(compiling):
    source = "__global__ void f(TYPE* x) { if (ON) *x = TWICE(*x) / BY; }"
    defines = {"TYPE": "float", "ON": True, "BY": 4.0, "TWICE(x)": "(2 * (x))"}
    x = torch.ones(1, device=compiling)
    Program(source, defines=defines, fast_math=True)["f"](x, grid=1, block=1)
    assert x.item() == 0.5


def test_an_empty_launch_does_nothing(compiling):
    empty, one = torch.empty(0, device=compiling), torch.ones(1, device=compiling)
    PROGRAM["scale<float>"].prepare(0)(empty, one, 2.0, 1)
    assert one.item() == 1


def test_autograd_notices_what_was_written(compiling):
    read, written = torch.ones(2, device=compiling), torch.ones(2, device=compiling)
    weight = torch.ones(2, device=compiling, requires_grad=True)
    of_read, of_written = (weight * read).sum(), (weight * written).sum()
    PROGRAM["scale<float>"].prepare(2)(read, written, 2.0, 2)
    of_read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_written.backward()


def scaled(x, by):
    out = torch.empty_like(x)
    PROGRAM["scale<float>"].prepare(x.numel())(x, out, by, x.numel())
    return out


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return scaled(x, 3.0)

    @staticmethod
    def backward(context, gradient):
        return scaled(gradient.contiguous(), 3.0)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=in_one_graph)])
def test_inside_an_autograd_function(compiled, compiling):
    def loss(x):
        return Tripled.apply(x + 1).square().sum()

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for size in (3, 300, 700):  # the later ones are compiled for any size
        x = torch.randn(size).to(compiling).requires_grad_()
        loss(x).backward()
        assert_close(x.grad, 18 * (x + 1))


@in_one_graph
def test_under_inductor():
    def work(x):
        total = torch.empty_like(x)
        PROGRAM["add"].prepare(len(x), 32)(x, scaled(x, 2.0), total, len(x))
        return total

    assert torch.compile(work, fullgraph=True)(torch.ones(40)).tolist() == [3] * 40


def test_compiled_on_any_torch():
    work = torch.compile(lambda x: scaled(x + 1, 2.0) + 1, backend="aot_eager")
    assert work(torch.ones(2)).tolist() == [5, 5]


def test_as_an_implementation_of_a_kernel(compiling):
    doubled = kernel(lambda x: None)
    for backend in ("cuda", "rocm", "torch"):
        doubled.register(backend, lambda x: scaled(x, 2.0))
    with torch.inference_mode():
        assert doubled(torch.ones(2, device=compiling)).tolist() == [2, 2]


def test_a_launch_follows_the_current_stream(sim):
    with torch.Stream(sim[1]):
        assert scaled(torch.ones(2).to(sim[1], non_blocking=True), 2.0).tolist() == [2, 2]


def test_a_device_keeps_its_own_constants_and_otherwise_takes_the_latest(sim):
    program = new_program()

    def total_of_taps(device):
        out = torch.empty(1, device=device)
        program["filter"].prepare(1)(torch.ones(5, device=device), out, 1)
        return out.item()

    program.set_constant("taps", torch.ones(5, device=sim[0]))
    assert total_of_taps(sim[1]) == 5
    program.set_constant("taps", torch.full((5,), 2.0))
    assert [total_of_taps(device) for device in (*sim, "cpu")] == [5, 10, 10]
