"""Where a move looks for tensors, and how it copies the objects around them."""

import logging
import threading
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from placement import device_of, to_device
from tests.move.things import HALF, SINGLE, Record, kind_of
from tests.support import CPU, Box, numbers, warns_once


class Stream:
    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration


NOT_SEARCHED = {
    "class": lambda: type("Config", (), {}),
    "Python module": lambda: types.ModuleType("constants"),
    "iterator": Stream,
    "loader": lambda: DataLoader(numbers()),
    "logger": lambda: logging.Logger("training"),
    "thread": threading.Thread,
}


@pytest.mark.parametrize("name", NOT_SEARCHED)
def test_what_is_not_searched(name, device_or_meta):
    thing = NOT_SEARCHED[name]()
    thing.table = numbers()
    assert to_device([thing, numbers()], device_or_meta)[0] is thing
    assert thing.table.device == CPU


def test_dict_keys_are_not_searched(device_or_meta):
    key = numbers()
    ((moved_key, value),) = to_device({key: numbers()}, device_or_meta).items()
    assert moved_key is key
    assert value.device == device_or_meta


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(numbers()),
        lambda: iter(DataLoader(numbers())),
        lambda: TensorDataset(numbers()),
        lambda: (batch for batch in numbers()),
    ],
    ids=["loader", "its iterator", "dataset", "generator"],
)
def test_a_source_of_batches_comes_back_unchanged_with_a_warning(make, device_or_meta):
    source = make()
    with warns_once("prefetch"):
        assert to_device(source, device_or_meta) is source
    assert [device_of(batch) for batch in source] == [CPU] * 3


@pytest.mark.parametrize("base", [object, dict, list])
def test_a_copy_is_made_without_init(base, device_or_meta):
    calls = []

    class Counting(base):
        def __init__(self):
            calls.append("__init__")
            self.x = numbers()

    moved = to_device(Counting(), device_or_meta)
    assert calls == ["__init__"]
    assert type(moved) is Counting
    assert moved.x.device == device_or_meta


@pytest.mark.parametrize("wrap", [Record, lambda x: Box(x=x)])
def test_what_is_met_twice_is_one_object_afterwards(wrap, device_or_meta):
    shared = wrap(numbers())
    first, (second,) = to_device([shared, (shared,)], device_or_meta)
    assert first is second
    assert device_of(first) == device_or_meta


def test_a_cycle_through_an_object_is_kept(device_or_meta):
    parent = Box(x=numbers())
    parent.children = [{"parent": parent}]
    moved = to_device(parent, device_or_meta)
    assert moved.children[0]["parent"] is moved
    assert moved.x.device == device_or_meta


def test_a_record_takes_its_module_along(device_or_meta):
    model = nn.Linear(1, 1)
    to_device(Record(model), device_or_meta)
    assert device_of(model) == device_or_meta


LIBRARIES = {
    "BatchEncoding": lambda items: pytest.importorskip("transformers").BatchEncoding(items),
    "BatchFeature": lambda items: pytest.importorskip("transformers").BatchFeature(items),
    "TensorDict": lambda items: pytest.importorskip("tensordict").TensorDict(items, [3]),
    "Data": lambda items: pytest.importorskip("torch_geometric.data").Data(**items),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_data_moves_whole_and_its_input_is_untouched(name, sim):
    original = LIBRARIES[name]({"ids": torch.arange(3), "x": numbers(), "more": {"y": numbers()}})
    moved = to_device(original, sim[1], dtype=HALF)
    assert type(moved) is type(original)
    assert kind_of(moved["ids"]) == (sim[1], torch.int64)
    assert kind_of(moved["x"]) == (sim[1], HALF)
    assert kind_of(moved["more"]["y"]) == (sim[1], HALF)
    assert {kind_of(original["x"]), kind_of(original["more"]["y"])} == {(CPU, SINGLE)}
