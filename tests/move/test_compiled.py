"""A move under `torch.compile` gives what it gives outside."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from placement import (
    _move,
    device_of,
    get_device,
    place,
    set_device,
    to_device,
)
from placement._move import compiled
from placement.kernels import kernel
from tests.move.differential import state
from tests.support import CPU, Box, numbers


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function):
    return torch.compile(function, backend="eager", fullgraph=True)


@pytest.mark.parametrize("device_id", [None, "gpu", "sim"])
@pytest.mark.parametrize("switch", [set_device, lambda i: torch.accelerator.set_device_index(i)])
def test_it_follows_the_current_device(switch, device_id, sim):
    step = whole(lambda x: to_device(x, device_id) + torch.ones(3, device=get_device(device_id)))
    for index in (0, 1, 0):
        switch(index)
        assert step(numbers()).device == sim[index]


@pytest.mark.parametrize("second", [1, "sim:1", torch.device("cpu"), -1, (1, 0)])
def test_a_second_id_needs_no_graph_break(second, sim):
    step = whole(lambda x: (to_device(x, 0) + 1, to_device([x], second)[0] + 1))
    assert [result.device for result in step(numbers())] == [sim[0], get_device(second)]


def test_the_id_may_be_an_argument(sim):
    step = whole(lambda x, device_id: to_device(x, device_id) + 1)
    assert [step(numbers(), index).device for index in (0, 1, -1, 0)] == [*sim, CPU, sim[0]]


def test_a_kernel_runs_on_two_devices_in_one_graph(sim):
    double = kernel(lambda x: x * 2)
    step = whole(lambda x: (double(x), double(to_device(x, 1))))
    assert [result.device for result in step(numbers())] == [CPU, sim[1]]


def test_a_list_without_strays_is_not_copied(sim):
    @whole
    def step(batch):
        moved = to_device(batch, 0)
        moved["log"].append(1)
        moved["there"].append(2)
        return moved["x"] + 1

    batch = {"x": numbers(), "log": [], "there": [numbers().to(sim[0])]}
    step(batch)
    assert (batch["log"], batch["there"][1:]) == ([1], [2])


@pytest.mark.parametrize("make", [lambda x: [x], lambda x: {"x": x}])
def test_what_is_shared_stays_shared(make, sim):
    x = numbers()
    shared = make(x)
    first, second, equal = whole(lambda batch: to_device(batch, 0))([shared, shared, make(x)])
    assert first is second
    assert equal is not first
    assert device_of([first, equal]) == sim[0]


@place(1)
class Holder:
    def __init__(self, x):
        self.x = x


@place(1)
@dataclasses.dataclass
class Record:
    x: torch.Tensor


class DecoratedInit:
    @place(1)
    def __init__(self, x):
        self.x = x


@place(1)
class Layer(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.register_buffer("x", x)


class Derived(Holder):
    def __init__(self, x):
        super().__init__(x)
        self.x = self.x * 1


@place(1)
def factory(x):
    return Holder(x)


@pytest.mark.parametrize("build", [Holder, Record, DecoratedInit, Layer, Derived, factory])
def test_a_placed_class_is_built_inside_compiled_code(build, sim):
    step = torch.compile(lambda x: build(x + 1).x + 1, backend="eager")
    for _ in range(2):
        result = step(numbers())
        assert (result.device, result.tolist()) == (sim[1], [3, 4, 5])


def test_a_move_to_meta_compiles_on_every_torch():
    step = whole(lambda x: (to_device(x, "meta"), to_device({"x": x}, "cpu")["x"] + 1))
    assert [result.device.type for result in step(numbers())] == ["meta", "cpu"]


def test_pairs_need_no_graph_break(sim):
    pairs = [(numbers(), numbers()), (numbers(), numbers())]
    assert device_of(whole(lambda batch: to_device(batch, 0))(pairs)) == sim[0]


def test_a_numpy_integer_is_an_index(sim):
    index = np.int64(1)
    step = torch.compile(lambda x: to_device(x, index) + 1, backend="eager")
    assert step(numbers()).device == sim[1]


def test_device_compiles_whole(sim):
    move = torch.compile(lambda x: to_device(x, device=1) + 1, backend="eager", fullgraph=True)
    assert move(numbers()).device == sim[1]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("has_counts", [False, True])
def test_what_the_compiler_traces_agrees_with_a_move_when_python_runs_it(
    dtype, has_counts, sim, monkeypatch
):
    x, inner = numbers(), [torch.arange(2), "text"]
    batch = {"x": x, "again": (x, inner), "inner": inner, "log": []}
    if has_counts:
        batch |= {"param_groups": [{"params": [0]}], "state": {0: {"step": torch.ones(())}}}
    answers = iter([True])
    monkeypatch.setattr(_move, "is_dynamo_compiling", lambda: next(answers, False))
    traced = to_device(batch, 1, dtype=dtype)
    assert state(traced) == state(to_device(batch, 1, dtype=dtype))
    assert traced["again"][0] is traced["x"]
    assert traced["log"] is batch["log"]


@pytest.mark.parametrize("options", [{"skip_keys": "y"}, {"dtype": torch.half, "keep_dtype": "y"}])
@pytest.mark.parametrize("kind", [dict, dataclasses.make_dataclass("Pair", ["x", "y"])])
def test_options_hold_across_a_graph_break(kind, options, sim):
    def step(x):
        return to_device(kind(x=x + 1, y=x + 2), 1, **options)

    assert state(torch.compile(step, backend="eager")(numbers())) == state(step(numbers()))


def test_what_looks_through_pythons_modules_finds_nothing_odd_in_ours():
    assert not hasattr(compiled._answers, "__file__")  # noqa: SLF001


def test_it_compiles_once_for_each_device_that_an_id_has_meant(sim):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    step = torch.compile(lambda x: to_device(x) + 1, backend=backend, fullgraph=True)
    for device in sim:
        set_device(device)
        assert [step(numbers()).device for _ in range(2)] == [device] * 2
    assert len(graphs) == 2


def test_nested_containers_need_no_graph_break(sim):
    batch = {"a": [numbers()], "b": (numbers(),)}
    assert device_of(whole(lambda batch: to_device(batch, 1))(batch)) == sim[1]


def test_the_move_of_an_object_is_a_graph_break(sim):
    def step(x):
        return to_device(Box(x=x + 1), 1).x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):  # noqa: SLF001
        whole(step)(numbers())
    result = torch.compile(step, backend="eager")(numbers())
    assert (result.device, result.tolist()) == (sim[1], [3, 4, 5])
