"""The table "Whose method" in docs/moves.md, and the rule under it, as of 1e00ae0.

pytest is set to make an error of any `PlacementWarning` that a test does not expect.
"""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from placement import device_of, to_device
from tests.released.moving import HALF, SINGLE, Failing, Record, kind_of, layer_with
from tests.support import CPU, Box, numbers, warns_once

# `to` of a module that you pass, or any module's `_apply`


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
        (Offloading, lambda model: model),
        (Offloading, lambda model: {"model": model}),
        (OffloadingInApply, lambda model: model),
        (OffloadingInApply, nn.Sequential),
    ],
    ids=["to", "to, in a dict", "_apply", "_apply of a child"],
)
def test_an_own_method_decides_and_plain_attributes_follow(kind, wrap, device_or_meta):
    kept, taken = model = kind(layer_with(gain=numbers()), layer_with(gain=numbers()))
    to_device(wrap(model), device_or_meta)
    assert kept.weight.device == CPU
    assert kept.gain.device == CPU
    assert taken.weight.device == device_or_meta
    assert taken.gain.device == device_or_meta


def test_both_methods_run_once_and_before_anything_has_moved(device_or_meta):
    calls = []

    class Both(nn.Linear):
        def to(self, device):
            calls.append(("to", self.weight.device, self.gain.device))
            return super().to(device)

        def _apply(self, fn, recurse=True):
            calls.append(("_apply", self.weight.device, self.gain.device))
            return super()._apply(fn, recurse)

    layer = Both(1, 1)
    layer.gain = numbers()
    to_device(layer, device_or_meta)
    assert calls == [("to", CPU, CPU), ("_apply", CPU, CPU)]
    assert device_of(layer) == device_or_meta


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
    def to(self, device, **kwargs):
        return self.note(device, **kwargs)


@pytest.mark.parametrize("kind", [ToldByName, ToldByArgs, ToldByKeywords])
def test_a_modules_to_gets_the_dtype(kind, device_or_meta):
    layer = to_device(kind(1, 1), device_or_meta, dtype=HALF)
    assert set(layer.told) == {device_or_meta, HALF}
    assert kind_of(layer.weight) == (device_or_meta, HALF)


def test_otherwise_the_cast_follows(device_or_meta):
    layer = to_device(NotTold(1, 1), device_or_meta, dtype=HALF)
    assert layer.told == [device_or_meta]
    assert kind_of(layer.weight) == (device_or_meta, HALF)


# `to` of a child module


class Noting(nn.Linear):
    calls = ()

    def to(self, device):
        self.calls += ((device, self.weight.device),)
        return self


class FailingChild(nn.Linear):
    error = NotImplementedError

    def to(self, device):
        raise self.error


def test_a_childs_to_runs_after_its_tensors_have_moved(device_or_meta):
    model = to_device(nn.Sequential(Noting(1, 1)), device_or_meta)
    assert model[0].calls == ((device_or_meta, device_or_meta),)


def test_a_childs_to_does_not_run_inside_a_module_with_its_own(device_or_meta):
    class Outer(nn.Sequential):
        def to(self, device):
            return super().to(device)

    child = Noting(1, 1)
    to_device(Outer(nn.Sequential(child)), device_or_meta)
    assert child.calls == ()
    assert child.weight.device == device_or_meta


def test_a_childs_failure_is_only_a_warning(device_or_meta):
    with warns_once(None):
        model = to_device(nn.Sequential(FailingChild(1, 1)), device_or_meta)
    assert device_of(model) == device_or_meta


def test_a_childs_out_of_memory_is_an_error(device_or_meta):
    model = nn.Sequential(FailingChild(1, 1))
    model[0].error = torch.cuda.OutOfMemoryError
    with pytest.raises(torch.cuda.OutOfMemoryError):
        to_device(model, device_or_meta)
    assert device_of(model) == CPU


# `to` of a tensor or parameter subclass


@pytest.mark.parametrize("is_there", [False, True])
def test_a_tensors_to_runs_even_if_the_device_matches(is_there, device):
    calls = []

    class Quantising(torch.Tensor):
        def to(self, *args, **kwargs):
            calls.append(self.device)
            return super().to(*args, **kwargs)

    start = device if is_there else CPU
    (moved,) = to_device([numbers().to(start).as_subclass(Quantising)], device)
    assert calls == [start]
    assert moved.device == device


@pytest.mark.parametrize("is_there", [False, True])
def test_a_parameters_to_runs_even_if_the_device_matches(is_there, device):
    class Quantising(nn.Parameter):
        def to(self, *args, **kwargs):
            self.data = self.data.char()
            return super().to(*args, **kwargs)

    model = nn.Module()
    model.weight = Quantising(numbers().to(device if is_there else CPU), requires_grad=False)
    to_device(model, device)
    assert kind_of(model.weight) == (device, torch.int8)
    assert model.weight.tolist() == [1, 2, 3]


# `to` of any other object


class Rows(Box):
    def to(self, device):
        self.rows = self.rows.to(device)
        return self


def test_an_objects_to_is_called_once_on_a_copy(device_or_meta):
    called_on = []

    class Counting(Rows):
        def to(self, device):
            called_on.append(self)
            return super().to(device)

    original = Counting(rows=numbers(), lengths=numbers())
    first, second = to_device([original, original], device_or_meta)
    assert len(called_on) == 1
    assert called_on[0] is not original
    assert first is second
    assert first.rows.device == device_or_meta
    assert first.lengths.device == CPU
    assert original.rows.device == CPU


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


def test_dtype_applies_to_the_result(device_or_meta):
    class Building:
        def to(self, device):
            return {"made": numbers().to(device)}

    moved = to_device(Building(), device_or_meta, dtype=HALF)
    assert kind_of(moved["made"]) == (device_or_meta, HALF)


class Pipeline(Box):
    def to(self, device):
        self.model.to(device)
        return self


def test_modules_behind_a_failing_to_are_put_back(device_or_meta):
    class GivingUp(Pipeline):
        def to(self, device):
            super().to(device)
            raise ValueError

    model = nn.Linear(1, 1)
    weight = model.weight
    with pytest.raises(ValueError):
        to_device(GivingUp(model=model), device_or_meta)
    assert model.weight is weight
    assert device_of(model) == CPU


def test_modules_behind_a_to_are_put_back_after_a_later_failure(device_or_meta):
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError):
        to_device([Pipeline(model=model), Failing()], device_or_meta)
    assert device_of(model) == CPU


# `to` of an object that owns modules


class Careful(Box):
    def to(self, device, dtype=None):
        self.told = dtype
        self.model.to(device, dtype)
        self.decoder.to(device, SINGLE)
        return self


def test_a_pipelines_modules_move_in_place(device_or_meta):
    original = Pipeline(model=nn.Linear(1, 1))
    moved = to_device(original, device_or_meta)
    assert moved.model is original.model
    assert device_of(moved.model) == device_or_meta


def test_a_pipeline_gets_the_dtype_and_may_ask_for_another(device_or_meta):
    original = Careful(model=nn.Linear(1, 1), decoder=nn.Linear(1, 1))
    moved = to_device(original, device_or_meta, dtype=HALF)
    assert moved.told == HALF
    assert not hasattr(original, "told")
    assert kind_of(moved.model.weight) == (device_or_meta, HALF)
    assert kind_of(moved.decoder.weight) == (device_or_meta, SINGLE)


def test_a_pipeline_that_takes_no_dtype_has_its_modules_cast(device_or_meta):
    moved = to_device(Pipeline(model=nn.Linear(1, 1)), device_or_meta, dtype=HALF)
    assert kind_of(moved.model.weight) == (device_or_meta, HALF)


@pytest.mark.parametrize("kind", [Pipeline, Careful])
def test_helpers_that_a_pipeline_leaves_are_not_cast(kind, device_or_meta):
    original = kind(model=nn.Linear(1, 1), decoder=nn.ReLU(), scheduler=Box(alphas=numbers()))
    moved = to_device(original, device_or_meta, dtype=HALF)
    assert kind_of(moved.scheduler.alphas) == (CPU, SINGLE)


# `to` of an object that cannot be copied safely


class Stream(Rows):
    def __iter__(self):
        return self

    def __next__(self):
        return self.rows


class Loader(DataLoader):
    to = Rows.to


class Handle(Rows):
    def __del__(self):
        pass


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
    [Stream, lambda: Loader([1]), Handle, with_a_finaliser, with_a_closure, with_a_hook],
    ids=["iterator", "loader", "__del__", "weakref.finalize", "closure", "hook"],
)
def test_what_cannot_be_copied_moves_itself(make, device_or_meta):
    thing = make()
    thing.rows = numbers()
    assert to_device([thing], device_or_meta)[0] is thing
    assert thing.rows.device == device_or_meta


# Which methods count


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
