"""`dtype=`, `keep_dtype=` and `skip_keys=` mean the same in every kind of holder."""

import collections

import pytest
import torch
from torch import nn

from placement import to_device
from tests.move.things import HALF, SINGLE, Record, kind_of, layer_with
from tests.support import CPU, Box, numbers

DATA = [dict, Box, Record, collections.namedtuple("Pair", "x y")]


def read(holder, name):
    return holder[name] if isinstance(holder, dict) else getattr(holder, name)


@pytest.mark.parametrize("source", [torch.float16, torch.float32, torch.float64])
def test_dtype_casts_floats(source, sim):
    (moved,) = to_device([numbers().to(source)], sim[1], dtype=HALF)
    assert kind_of(moved) == (sim[1], HALF)
    assert moved.tolist() == [1, 2, 3]


@pytest.mark.parametrize("holder", [*DATA, layer_with])
def test_dtype_never_casts_integers_or_complex_numbers(holder, sim):
    for dtype in (torch.int64, torch.uint8, torch.bool, torch.complex64):
        moved = to_device(holder(x=numbers().to(dtype), y=None), sim[1], dtype=HALF)
        assert kind_of(read(moved, "x")) == (sim[1], dtype)


def test_a_complex_tensor_keeps_its_values_alone_and_as_a_buffer(sim):
    model = nn.Module()
    model.register_buffer("phases", torch.tensor([1 + 2j]))
    assert to_device(model.phases, sim[1], dtype=SINGLE).tolist() == [1 + 2j]
    assert to_device(model, sim[1], dtype=SINGLE).phases.tolist() == [1 + 2j]


@pytest.mark.parametrize("as_a_state_dict", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_count_is_not_cast_and_stays_where_torch_keeps_it(fused, as_a_state_dict, sim):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    model(numbers()).backward()
    optimizer.step()
    if as_a_state_dict:
        state = to_device([optimizer.state_dict()], sim[1], dtype=HALF)[0]["state"][0]
    else:
        state = to_device((model, optimizer), sim[1], dtype=HALF)[1].state[model.weight]
    assert kind_of(state["exp_avg"]) == (sim[1], HALF)
    assert kind_of(state["step"]) == (sim[1] if fused else CPU, SINGLE)


@pytest.mark.parametrize("names", ["y", ["y", "absent"]])
@pytest.mark.parametrize("holder", DATA)
def test_keep_dtype_moves_without_casting_at_any_depth(holder, names, device_or_meta):
    batch = {"outer": [holder(x=numbers(), y=[{"inner": numbers()}])]}
    (moved,) = to_device(batch, device_or_meta, dtype=HALF, keep_dtype=names)["outer"]
    assert kind_of(read(moved, "x")) == (device_or_meta, HALF)
    assert kind_of(read(moved, "y")[0]["inner"]) == (device_or_meta, SINGLE)


@pytest.mark.parametrize("names", [("kept", "alias"), ("alias", "kept")])
def test_a_kept_tensor_is_cast_under_neither_name(names, device_or_meta):
    holder = Box(**dict.fromkeys(names, numbers()))
    moved = to_device(holder, device_or_meta, dtype=HALF, keep_dtype="kept")
    assert {kind_of(moved.kept), kind_of(moved.alias)} == {(device_or_meta, SINGLE)}


@pytest.mark.parametrize("names", ["y", ["y", "absent"]])
@pytest.mark.parametrize("holder", DATA)
def test_skip_keys_leaves_tensors_at_any_depth(holder, names, device_or_meta):
    skipped = numbers()
    batch = {"outer": [holder(x=numbers(), y=[{"inner": skipped}])]}
    (moved,) = to_device(batch, device_or_meta, dtype=HALF, skip_keys=names)["outer"]
    assert kind_of(read(moved, "x")) == (device_or_meta, HALF)
    assert read(moved, "y")[0]["inner"] is skipped
    assert kind_of(skipped) == (CPU, SINGLE)


def test_skip_keys_names_children_and_parameters(device_or_meta):
    model = nn.ModuleDict({"body": nn.Linear(1, 1), "norm": nn.BatchNorm1d(1)})
    to_device(model, device_or_meta, skip_keys=["norm", "bias"])
    assert {t.device for t in (model.body.bias, model.norm.weight, model.norm.running_var)} == {CPU}
    assert model.body.weight.device == device_or_meta
