"""Which `to` methods are called, on which object, and with which arguments."""

import copy
import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from placement import device_of, to_device
from tests.move.things import HALF, SINGLE, Record, kind_of, layer_with
from tests.support import CPU, Box, numbers, start_simulator

# Signatures


def noting(base, parameters, **attributes):
    """An instance of `base` whose `to` has these parameters, and the list of its calls."""
    calls = []
    method = eval(f"lambda self, {parameters}: calls.append('to') or self", {"calls": calls})
    thing = type("Thing", (base,), {"to": method})()
    vars(thing).update(attributes, x=numbers())
    return thing, calls


@pytest.mark.parametrize("parameters", ["device", "*, device", "dtype=None, device=None", "*args"])
@pytest.mark.parametrize("base", [object, nn.Module])
def test_a_to_that_takes_a_device_counts(base, parameters, device_or_meta):
    thing, calls = noting(base, parameters)
    to_device(thing, device_or_meta)
    assert calls == ["to"]


HAS_A_DEVICE = pytest.mark.parametrize(
    ("base", "attributes"), [(nn.Module, {}), (object, {"device": CPU})], ids=["module", "object"]
)


@HAS_A_DEVICE
@pytest.mark.parametrize("parameters", ["dest", "**kwargs"])
def test_other_signatures_count_on_what_has_a_device(parameters, base, attributes, device_or_meta):
    thing, calls = noting(base, parameters, **attributes)
    to_device(thing, device_or_meta)
    assert calls == ["to"]


@pytest.mark.parametrize("parameters", ["dest", "**kwargs"])
def test_other_signatures_do_not_count_elsewhere(parameters, device_or_meta):
    thing, calls = noting(object, parameters)
    assert to_device(thing, device_or_meta).x.device == device_or_meta
    assert calls == []


@HAS_A_DEVICE
@pytest.mark.parametrize("parameter", ["unit", "dtype", "type", "format", "currency"])
def test_a_conversion_never_counts(parameter, base, attributes, device_or_meta):
    thing, calls = noting(base, parameter, **attributes)
    assert to_device(thing, device_or_meta).x.device == device_or_meta
    assert calls == []


# Modules


class Told(nn.Linear):
    def note(self, *args, **kwargs):
        self.told = [*args, *kwargs.values()]
        return super().to(*args, **kwargs)


class ToldByName(Told):
    def to(self, device, dtype=None):
        return self.note(device, dtype)


class ToldByArgs(Told):
    def to(self, *args):
        return self.note(*args)


class ToldByKeywords(Told):
    def to(self, **kwargs):
        return self.note(**kwargs)


class NotTold(Told):
    def to(self, device):
        return self.note(device)


@pytest.mark.parametrize("kind", [ToldByName, ToldByArgs, ToldByKeywords])
def test_a_modules_to_gets_the_dtype(kind, device_or_meta):
    layer = to_device(kind(1, 1), device_or_meta, dtype=HALF)
    assert set(layer.told) == {device_or_meta, HALF}
    assert kind_of(layer.weight) == (device_or_meta, HALF)


def test_the_cast_follows_a_to_that_takes_no_dtype(device_or_meta):
    layer = to_device(NotTold(1, 1), device_or_meta, dtype=HALF)
    assert layer.told == [device_or_meta]
    assert kind_of(layer.weight) == (device_or_meta, HALF)


class Offloading(nn.Sequential):
    def to(self, device):
        self[1].to(device)
        return self


class OffloadingInApply(nn.Sequential):
    def _apply(self, fn, recurse=True):
        self[1]._apply(fn)
        return self


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Offloading, lambda model: {"model": model}),
        (OffloadingInApply, lambda model: model),
        (OffloadingInApply, nn.Sequential),
    ],
    ids=["to, in a dict", "_apply", "_apply of a child"],
)
def test_an_own_method_decides_and_plain_attributes_follow(kind, wrap, device_or_meta):
    kept, taken = model = kind(layer_with(gain=numbers()), layer_with(gain=numbers()))
    to_device(wrap(model), device_or_meta)
    assert kept.weight.device == CPU
    assert kept.gain.device == CPU
    assert taken.weight.device == device_or_meta
    assert taken.gain.device == device_or_meta


def test_a_module_whose_to_returns_another_is_itself_moved(device_or_meta):
    class Copying(nn.Linear):
        def to(self, device):
            return nn.Module.to(copy.deepcopy(self), device)

    layer = Copying(1, 1)
    assert to_device(layer, device_or_meta) is layer
    assert device_of(layer) == device_or_meta


def test_tensordict_parameters_are_themselves_moved(sim):
    tensordict = pytest.importorskip("tensordict")
    items = tensordict.TensorDict({"weight": nn.Parameter(numbers())}, [3])
    parameters = tensordict.nn.TensorDictParams(items, no_convert=True)
    assert to_device(parameters, sim[1]) is parameters
    assert parameters["weight"].device == sim[1]


@pytest.mark.parametrize("base", [nn.Module, dataclasses.make_dataclass("Empty", [])])
def test_a_parts_to_is_called_unless_the_part_is_skipped(base, device_or_meta):
    part, calls = noting(base, "device")
    to_device(layer_with(part=part), device_or_meta, skip_keys="part")
    assert calls == []
    to_device(layer_with(part=part), device_or_meta)
    assert calls == ["to"]


# Tensors


@pytest.mark.parametrize("is_there", [False, True])
def test_a_tensors_to_runs_even_if_the_device_matches(is_there, sim):
    calls = []

    class Quantising(torch.Tensor):
        def to(self, *args, **kwargs):
            calls.append(self.device)
            return super().to(*args, **kwargs)

    start = sim[1] if is_there else CPU
    (moved,) = to_device([numbers().to(start).as_subclass(Quantising)], sim[1])
    assert calls == [start]
    assert moved.device == sim[1]


@pytest.mark.parametrize("keep_parameters", [True, False])
@pytest.mark.parametrize("is_there", [False, True])
def test_a_parameters_to_runs_even_if_the_device_matches(is_there, keep_parameters):
    class Quantising(nn.Parameter):
        def to(self, *args, **kwargs):
            self.data = self.data.char()
            return super().to(*args, **kwargs)

    device, model = start_simulator(keep_parameters=keep_parameters)[1], nn.Module()
    model.weight = Quantising(numbers().to(device if is_there else CPU), requires_grad=False)
    to_device(model, device)
    assert kind_of(model.weight) == (device, torch.int8)
    assert model.weight.tolist() == [1, 2, 3]


# Other objects


def test_the_copy_has_its_own_lists_dicts_and_records(device_or_meta):
    class Writing(Box):
        def to(self, device):
            self.listed[0] = self.listed[0].to(device)
            self.named["x"] = self.named["x"].to(device)
            self.record.x = self.record.x.to(device)
            return self

    original = Writing(listed=[numbers()], named={"x": numbers()}, record=Record(numbers()))
    assert device_of(to_device(original, device_or_meta)) == device_or_meta
    assert device_of(original) == CPU


def test_dtype_applies_to_the_result_of_a_to_that_takes_none(device_or_meta):
    class Building:
        def to(self, device):
            return {"made": numbers().to(device)}

    moved = to_device(Building(), device_or_meta, dtype=HALF)
    assert kind_of(moved["made"]) == (device_or_meta, HALF)


def test_dtype_spares_the_helpers_that_a_pipeline_leaves(device_or_meta):
    class Pipeline(Box):
        def to(self, device):
            self.model.to(device)

    original = Pipeline(model=nn.Linear(1, 1), scheduler=Box(alphas=numbers()))
    moved = to_device(original, device_or_meta, dtype=HALF)
    assert kind_of(moved.scheduler.alphas) == (CPU, SINGLE)


class Rows(Box):
    def to(self, device):
        self.rows = self.rows.to(device)
        return self


class Stream(Rows):
    def __iter__(self):
        return self

    def __next__(self):
        return self.rows


class Loader(DataLoader):
    to = Rows.to


def with_a_finaliser():
    thing = Rows()
    weakref.finalize(thing, int)
    return thing


def with_a_closure():
    thing = Rows()
    thing.read = lambda: thing.rows
    return thing


def with_a_hook():
    thing = Rows(body=nn.Identity())
    thing.body.register_forward_hook(lambda module, inputs, output: output * thing.rows)
    return thing


@pytest.mark.parametrize(
    "make",
    [Stream, lambda: Loader([1]), with_a_finaliser, with_a_closure, with_a_hook],
    ids=["iterator", "loader", "weakref.finalize", "closure", "hook"],
)
def test_what_cannot_be_copied_moves_itself(make, device_or_meta):
    thing = make()
    thing.rows = numbers()
    assert to_device([thing], device_or_meta)[0] is thing
    assert thing.rows.device == device_or_meta
