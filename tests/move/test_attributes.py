"""What a module holds without registering it."""

import collections

import pytest
import torch
from torch import nn

from placement import device_of, to_device
from tests.move.things import Record, layer_with
from tests.support import CPU, numbers, warns_once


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
def test_the_module_gets_a_moved_copy_of_a_plain_attribute(wrap, unwrap, device_or_meta):
    layer = layer_with(held=(held := wrap(numbers())))
    to_device(nn.Sequential(layer), device_or_meta)
    assert unwrap(layer.held).device == device_or_meta
    assert unwrap(held).device == CPU


@EACH_PLAIN
def test_skip_keys_leaves_plain_attributes(wrap, unwrap, device_or_meta):
    held = wrap(numbers())
    assert to_device(layer_with(held=held), device_or_meta, skip_keys="held").held is held
    assert unwrap(held).device == CPU


def test_a_container_in_which_nothing_moves_is_kept(device_or_meta):
    names = ["cat"]
    assert to_device(layer_with(names=names), device_or_meta).names is names


def test_a_module_in_a_plain_attribute_moves_with_a_warning(device_or_meta):
    model, teacher = nn.Linear(1, 1), nn.Linear(1, 1)
    vars(model)["teacher"] = teacher
    with warns_once("teacher"):
        to_device(model, device_or_meta)
    assert device_of(teacher) == device_or_meta


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: x], ids=["list", "attribute"])
def test_skip_keys_leaves_an_unregistered_module(wrap, device_or_meta):
    model, teacher = nn.Linear(1, 1), nn.Linear(1, 1)
    vars(model)["teacher"] = wrap(teacher)
    to_device(model, device_or_meta, skip_keys="teacher")
    assert device_of(teacher) == CPU


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_modules_plain_tensors_are_not_found(sim):
    scripted = to_device(torch.jit.script(layer_with(gain=numbers())), sim[1])
    assert scripted.weight.device == sim[1]
    assert scripted.gain.device == CPU
