import collections
from importlib.util import find_spec

import pytest
import torch

from placement import PlacementError, PlacementWarning, device_manager
from placement.kernels import KernelBackend, kernel
from tests.fakes import stacks
from tests.support import numbers, run


@pytest.fixture
def double():
    return kernel(lambda x, *others, **named: x * 2)


@pytest.fixture
def with_triton(host, monkeypatch):
    if not find_spec("triton"):
        pytest.skip("needs triton")
    monkeypatch.syspath_prepend(host.site)
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def test_the_choice_follows_the_arguments_device(double, with_triton):
    double.register("triton")(lambda x, *others, **named: "triton")
    cpu, meta = numbers(), numbers().to("meta")
    assert double(cpu) == double(x=cpu) == "triton"
    assert double(meta).is_meta
    for elsewhere in (meta, [meta], collections.UserDict(x=meta), meta.device):
        assert double(cpu, weight=elsewhere).tolist() == [2, 4, 6]


@pytest.mark.parametrize("backend", ["cuda", "rocm"])
def test_cuda_and_rocm_never_overwrite_each_other(backend, double, monkeypatch):
    double.register("cuda", lambda device: "cuda")
    double.register(KernelBackend.rocm, lambda device: "rocm")
    getattr(stacks, backend)(monkeypatch)
    assert double(torch.device("cuda:1")) == backend


def test_using_says_why_not(double):
    double.register("cuda", print)
    assert double.using("torch")(numbers()).tolist() == [2, 4, 6]
    with pytest.raises(PlacementError, match="cuda implementation.*cpu runs only"):
        double.using("cuda")(numbers())
    with pytest.raises(PlacementError, match="none is registered"):
        double.using("nki")(numbers())
    with pytest.raises(ValueError, match="triton"):
        double.using("tritan")
    with pytest.raises(ValueError, match="package.module:function"):
        double.register("triton", "no_colon")


def test_jax_is_only_chosen_through_using(double):
    jax = pytest.importorskip("jax")
    double.register("jax", lambda x: x * 3)
    assert double(numbers()).tolist() == [2, 4, 6]
    assert jax.jit(double.using("jax"))(jax.numpy.ones(1)).tolist() == [3]
    assert double.using("jax")(jax.numpy.ones(1)).tolist() == [3]


def test_lazy_candidates_are_tried_in_order(double, with_triton, host):
    host.install("broken_kernels", "import a_dependency_that_is_missing")
    host.install("good_kernels", "def run(x): return 'good'")
    double.register("triton", "absent.module:run", "broken_kernels:run", "good_kernels:absent")
    double.register("triton", "good_kernels:run")
    with pytest.warns(PlacementWarning, match="broken_kernels:run.*a_dependency") as caught:
        assert double(numbers()) == "good"
        device_manager.refresh()
        assert double(numbers()) == "good"
    assert len(caught) == 1


def test_an_error_in_the_chosen_kernel_is_not_hidden(double, with_triton):
    assert double(numbers()).tolist() == [2, 4, 6]
    double.register("triton", lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        double(numbers())


def test_under_autograd_and_compile(double, with_triton):
    double.register("triton", lambda x: x * 3)
    step = torch.compile(
        lambda x: double(x) + double.using("torch")(x), backend="aot_eager", fullgraph=True
    )
    x = numbers().requires_grad_()
    step(x).sum().backward()
    assert x.grad.tolist() == [5, 5, 5]


def test_a_method_can_be_a_kernel():
    class Layer:
        @kernel
        def scale(self, x):
            return x * 2

    assert Layer().scale(numbers()).tolist() == [2, 4, 6]


def test_a_real_triton_kernel_in_the_interpreter(sim):
    pytest.importorskip("triton")
    output = run("examples/triton_kernel.py", TRITON_INTERPRET="1", PLACEMENT_BACKEND="sim")
    assert "sim:0 runs: triton, torch" in output and "agrees" in output


@pytest.mark.parametrize("on", ["cpu", "meta"])
def test_an_argument_may_be_cyclic(on, double, with_triton):
    double.register("triton")(lambda x, options: "triton")
    options = {"children": []}
    options["children"] += [options, options, numbers().to(on)]
    assert isinstance(double(numbers(), options), str) == (on == "cpu")
