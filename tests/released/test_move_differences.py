"""The table "Differences from `.to`" in docs/moves.md, as of 1e00ae0.

Each row has what `to_device` does, whether it warns, and how to get what `.to` does. pytest is set
to make an error of any `PlacementWarning` that a test does not expect.
"""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn

from placement import PlacementError, device_of, place, to_device
from tests.released.moving import (
    HALF,
    SINGLE,
    Failing,
    Record,
    inexact,
    kind_of,
    layer_with,
    leave_room,
    manager_without_float64,
    tied,
    trained,
)
from tests.support import CPU, Box, numbers, warns_once

# A module's plain tensors, containers and records


def attrs_record(x):
    return pytest.importorskip("attrs").make_class("Record", ["x"])(x)


def pydantic_record(x):
    return pytest.importorskip("pydantic").create_model("Record", x=(object, ...))(x=x)


PLAIN = {
    "tensor": (lambda x: x, lambda held: held),
    "list": (lambda x: [x], lambda held: held[0]),
    "tuple": (lambda x: (x,), lambda held: held[0]),
    "dict": (lambda x: {"x": [x]}, lambda held: held["x"][0]),
    "dataclass": (Record, lambda held: held.x),
    "named tuple": (collections.namedtuple("Single", "x"), lambda held: held.x),
    "attrs": (attrs_record, lambda held: held.x),
    "pydantic": (pydantic_record, lambda held: held.x),
    "distribution": (torch.distributions.Exponential, lambda held: held.rate),
}
EACH_PLAIN = pytest.mark.parametrize(("wrap", "unwrap"), PLAIN.values(), ids=PLAIN)


@EACH_PLAIN
def test_plain_attributes_move(wrap, unwrap, device_or_meta):
    layer = layer_with(held=wrap(numbers()))
    to_device(nn.Sequential(layer), device_or_meta)
    assert unwrap(layer.held).device == device_or_meta


@EACH_PLAIN
def test_skip_keys_leaves_plain_attributes(wrap, unwrap, device_or_meta):
    held = wrap(numbers())
    assert to_device(layer_with(held=held), device_or_meta, skip_keys="held").held is held
    assert unwrap(held).device == CPU


def test_a_modules_other_objects_stay(device_or_meta):
    trainer = Box(best=numbers())
    assert to_device(layer_with(trainer=trainer), device_or_meta).trainer is trainer
    assert trainer.best.device == CPU


# The same, or a pipeline's own tensors, under `dtype=`


class Pipeline(Box):
    def to(self, device, dtype=None):
        self.model.to(device, dtype)
        return self


def pipeline_with(**attributes):
    return Pipeline(model=nn.Linear(1, 1), **attributes)


@EACH_PLAIN
def test_plain_attributes_are_cast_silently_if_no_value_changes(wrap, unwrap, device_or_meta):
    layer = to_device(layer_with(held=wrap(numbers())), device_or_meta, dtype=HALF)
    assert unwrap(layer.held).dtype == HALF


def test_a_pipelines_tensors_are_cast_silently_if_no_value_changes(device_or_meta):
    assert to_device(pipeline_with(held=numbers()), device_or_meta, dtype=HALF).held.dtype == HALF


@pytest.mark.parametrize("make", [layer_with, pipeline_with])
def test_a_cast_that_changes_a_value_warns(make, device_or_meta):
    with warns_once("held"):
        moved = to_device(make(held=inexact()), device_or_meta, dtype=HALF)
    assert moved.held.dtype == HALF


@pytest.mark.parametrize("make", [layer_with, pipeline_with])
def test_keep_dtype_prevents_that_cast(make, device):
    moved = to_device(make(held=inexact()), device, dtype=HALF, keep_dtype="held")
    assert moved.held.tolist() == [257]


# A module's list or dict that no hook names


@pytest.mark.parametrize("name", ["list", "dict"])
def test_the_module_gets_a_copy_of_a_container(name, device_or_meta):
    wrap, unwrap = PLAIN[name]
    held = wrap(numbers())
    assert to_device(layer_with(held=held), device_or_meta).held is not held
    assert unwrap(held).device == CPU


def test_a_container_in_which_nothing_moves_is_kept(device_or_meta):
    names = ["cat"]
    assert to_device(layer_with(names=names), device_or_meta).names is names


# A hook's container that another module has taken to another accelerator


def tapped(taps):
    layer = layer_with(taps=taps)
    layer.register_forward_hook(lambda module, inputs, output: taps.update(last=output))
    return layer


def test_a_second_module_gets_a_copy_of_a_hooks_container(sim):
    taps = {"last": numbers()}
    first, second = tapped(taps), tapped(taps)
    to_device(first, sim[0])
    with warns_once("taps"):
        to_device(second, sim[1])
    assert first.taps is taps
    assert taps["last"].device == sim[0]
    assert second.taps["last"].device == sim[1]


def test_modules_with_a_container_and_a_hook_each_keep_them(sim):
    containers = [{"last": numbers()}, {"last": numbers()}]
    first, second = map(to_device, map(tapped, containers), sim)
    assert first.taps is containers[0]
    assert second.taps is containers[1]


# A module in a plain list or attribute

UNREGISTERED = pytest.mark.parametrize(
    "wrap", [lambda module: [module], lambda module: module], ids=["list", "attribute"]
)


@UNREGISTERED
def test_an_unregistered_module_moves_with_a_warning(wrap, device_or_meta):
    model, teacher = nn.Linear(1, 1), nn.Linear(1, 1)
    vars(model)["teacher"] = wrap(teacher)
    with warns_once("teacher"):
        to_device(model, device_or_meta)
    assert device_of(teacher) == device_or_meta


@UNREGISTERED
def test_skip_keys_leaves_an_unregistered_module(wrap, device_or_meta):
    model, teacher = nn.Linear(1, 1), nn.Linear(1, 1)
    vars(model)["teacher"] = wrap(teacher)
    to_device(model, device_or_meta, skip_keys="teacher")
    assert device_of(teacher) == CPU


# A child's own `to`, or that of a module's record


class Noting:
    noted, fails = None, False

    def to(self, device):
        if self.fails:
            raise NotImplementedError
        self.noted = device
        return self


class NotingChild(Noting, nn.Module):
    pass


@dataclasses.dataclass
class NotingRecord(Noting):
    pass


EACH_PART = pytest.mark.parametrize("kind", [NotingChild, NotingRecord])


@EACH_PART
def test_a_parts_to_is_called(kind, device_or_meta):
    assert to_device(layer_with(part=kind()), device_or_meta).part.noted == device_or_meta


@EACH_PART
def test_a_parts_to_warns_if_it_fails(kind, device_or_meta):
    model = layer_with(part=kind())
    model.part.fails = True
    with warns_once("part"):
        to_device(model, device_or_meta)
    assert model.weight.device == device_or_meta


@EACH_PART
def test_skip_keys_leaves_a_parts_to_uncalled(kind, device_or_meta):
    assert to_device(layer_with(part=kind()), device_or_meta, skip_keys="part").part.noted is None


# A module's `to` that returns a new module


def test_a_module_whose_to_returns_another_is_itself_moved(device_or_meta):
    class Copying(nn.Linear):
        def to(self, device):
            return nn.Module.to(copy.deepcopy(self), device)

    layer = Copying(1, 1)
    assert to_device(layer, device_or_meta) is layer
    assert device_of(layer) == device_or_meta


def test_tensordict_parameters_are_themselves_moved(device):
    tensordict = pytest.importorskip("tensordict")
    items = tensordict.TensorDict({"weight": nn.Parameter(numbers())}, [3])
    parameters = tensordict.nn.TensorDictParams(items, no_convert=True)
    assert to_device(parameters, device) is parameters
    assert parameters["weight"].device == device


# Data with its own `to`, under `dtype=`; and a `to` that works in place on data


class Sample(Box):
    def to(self, device, dtype=None):
        self.image, self.boxes = self.image.to(device, dtype), self.boxes.to(device)
        return self


def test_every_float_in_the_result_of_a_to_is_cast(device_or_meta):
    original = Sample(image=numbers(), boxes=inexact(), left=inexact(), ids=torch.arange(3))
    moved = to_device(original, device_or_meta, dtype=HALF)
    assert {moved.image.dtype, moved.boxes.dtype, moved.left.dtype} == {HALF}
    assert moved.ids.dtype == torch.int64


def test_keep_dtype_reaches_into_the_result_of_a_to(device_or_meta):
    original = Sample(image=numbers(), boxes=inexact())
    moved = to_device(original, device_or_meta, dtype=HALF, keep_dtype="boxes")
    assert moved.image.dtype == HALF
    assert kind_of(moved.boxes) == (device_or_meta, SINGLE)


@pytest.mark.parametrize("returns_itself", [True, False])
def test_a_to_that_works_in_place_changes_a_copy(returns_itself, device_or_meta):
    class InPlace(Box):
        def to(self, device):
            self.x = self.x.to(device)
            return self if returns_itself else None

    original = InPlace(x=numbers())
    assert to_device(original, device_or_meta).x.device == device_or_meta
    assert original.x.device == CPU


# The data of transformers, tensordict and PyG

LIBRARIES = {
    "BatchEncoding": lambda items: pytest.importorskip("transformers").BatchEncoding(items),
    "BatchFeature": lambda items: pytest.importorskip("transformers").BatchFeature(items),
    "TensorDict": lambda items: pytest.importorskip("tensordict").TensorDict(items, [3]),
    "Data": lambda items: pytest.importorskip("torch_geometric.data").Data(**items),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_data_moves_whole_and_its_input_is_untouched(name, device):
    original = LIBRARIES[name]({"ids": torch.arange(3), "x": numbers(), "more": {"y": numbers()}})
    moved = to_device(original, device, dtype=HALF)
    assert type(moved) is type(original)
    assert kind_of(moved["ids"]) == (device, torch.int64)
    assert kind_of(moved["x"]) == (device, HALF)
    assert kind_of(moved["more"]["y"]) == (device, HALF)
    assert {kind_of(original["x"]), kind_of(original["more"]["y"])} == {(CPU, SINGLE)}


# A placed class that is no module, and has a `to`


class Choosy(Box):
    was_called = False

    def to(self, device):
        self.x, self.was_called = self.x.to(device), True
        return self


def test_a_placed_class_moves_all_that_it_holds_without_its_to(device_or_meta):
    @place(device_or_meta)
    class Placed(Choosy):
        pass

    with warns_once(None):
        built = Placed(x=numbers(), y=numbers())
    assert {built.x.device, built.y.device} == {device_or_meta}
    assert not built.was_called


def test_a_placed_function_calls_that_to(device_or_meta):
    built = place(device_or_meta)(lambda: Choosy(x=numbers(), y=numbers()))()
    assert built.x.device == device_or_meta
    assert built.y.device == CPU


# Complex tensors under `dtype=`


def test_complex_tensors_keep_their_dtype(device):
    model = nn.Module()
    model.register_buffer("phases", torch.tensor([1 + 2j]))
    assert to_device(model.phases, device, dtype=SINGLE).tolist() == [1 + 2j]
    assert to_device(model, device, dtype=SINGLE).phases.tolist() == [1 + 2j]
    assert kind_of(model.phases) == (device, torch.complex64)


# Tied weights and optimizers on XLA. "If torch cannot swap one" is among the edge cases.


def test_tied_weights_and_optimizers_are_kept(device_or_meta):
    model = tied()
    weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), lr=1)
    to_device(model, device_or_meta)
    assert model[0].weight is weight
    assert model[1].weight is weight
    assert optimizer.param_groups[0]["params"][0] is weight
    assert weight.device == device_or_meta


# float64 on a device without it


def test_float64_gives_float32_with_a_warning():
    manager = manager_without_float64()
    with warns_once("float64"):
        layer = manager.move_tensor_to_device(nn.Linear(1, 1).double())
    assert kind_of(layer.weight) == (manager.to_torch_device(0), SINGLE)


# `non_blocking=True` to the CPU


@pytest.mark.parametrize("make", [Box, Record, layer_with])
def test_a_download_waits(make, device):
    there = to_device(make(x=numbers()), device)
    assert to_device(there, CPU, non_blocking=True).x.tolist() == [1, 2, 3]


# A failure or Ctrl-C half-way


def contents(model, optimizer):
    tensors = [*model.parameters(), model.weight.grad, model.gain, *model.tables]
    tensors += optimizer.state[model.weight].values()
    return [(id(tensor), *kind_of(tensor), tensor.tolist()) for tensor in tensors]


def trained_with_attributes():
    model, optimizer = trained()
    model.gain, model.tables = numbers(), [numbers(64)]
    return model, optimizer


@pytest.mark.parametrize("dtype", [None, HALF])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_puts_everything_back(error, dtype, device_or_meta):
    pair = trained_with_attributes()
    before = contents(*pair)
    with pytest.raises(error):
        to_device([pair, Failing(error)], device_or_meta, dtype=dtype)
    assert contents(*pair) == before


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_out_of_memory_puts_everything_back(keep_parameters, sim):
    pair = trained_with_attributes()
    before = contents(*pair)
    leave_room(sim[1], 200, keep_parameters=keep_parameters)
    with pytest.raises(torch.OutOfMemoryError):
        to_device(pair, sim[1])
    assert contents(*pair) == before


# A parameter or buffer on `meta` that would have to leave it


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Linear(1, 1, device="meta"), lambda: nn.BatchNorm1d(1, affine=False).to("meta")],
    ids=["parameter", "buffer"],
)
def test_a_weight_on_meta_is_refused_with_nothing_moved(make, device):
    model = nn.Sequential(layer_with(gain=numbers()), make())
    with pytest.raises(PlacementError, match="meta"):
        to_device(model, device)
    assert device_of(model[0]) == CPU
    assert device_of(to_device(model.to_empty(device=device), device)) == device


def test_a_weight_on_meta_that_need_not_leave_is_not_refused(device):
    model = nn.ModuleDict({"head": nn.Linear(1, 1), "later": nn.Linear(1, 1, device="meta")})
    assert to_device(model, device, skip_keys="later").head.weight.device == device


def test_a_plain_attribute_or_template_on_meta_stays(device):
    model = layer_with(gain=numbers().to("meta"), template=[nn.Linear(1, 1, device="meta")])
    to_device(model, device)
    assert model.weight.device == device
    assert model.gain.is_meta
    assert model.template[0].weight.is_meta


# A model spread by accelerate or FSDP that would have to move


@pytest.fixture
def dispatched(sim):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return pytest.importorskip("accelerate").dispatch_model(model, {"0": sim[0], "1": sim[1]})


@pytest.fixture
def offloaded(sim):
    return pytest.importorskip("accelerate").cpu_offload(nn.Sequential(nn.Linear(2, 2)), sim[0])


@pytest.fixture
def sharded(sim, tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        yield fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("how", ["dispatched", "offloaded", "sharded"])
def test_a_spread_model_is_refused_with_nothing_moved(how, sim, request):
    head, spread = nn.Linear(1, 1), request.getfixturevalue(how)
    before = [parameter.device for parameter in spread.parameters()]
    with pytest.raises(PlacementError):
        to_device({"head": head, "spread": spread}, sim[1])
    assert device_of(head) == CPU
    to_device({"head": head, "spread": spread}, sim[1], skip_keys="spread")
    assert device_of(head) == sim[1]
    assert [parameter.device for parameter in spread.parameters()] == before


def test_a_spread_model_that_need_not_move_is_not_refused(sharded):
    assert to_device(sharded, CPU) is sharded
