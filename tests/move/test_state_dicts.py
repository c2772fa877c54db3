"""Tied weights stay tied in a state dict, so that a checkpoint holds them once."""

import collections
import io

import pytest
import torch
from torch import nn

from placement import to_device
from tests.support import CPU, Box, numbers, transfers_during

HALF = torch.bfloat16


def tied_model(layers=0):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    return model.extend(nn.Linear(1, 1) for _ in range(layers))


def saved_size(thing):
    torch.save(thing, file := io.BytesIO())
    return file.tell()


def are_tied(first, second):
    first.fill_(7)
    return bool((second == 7).all())


@pytest.mark.parametrize("layers", [0, 40], ids=["few", "packed"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"model": x}, lambda x: [Box(state=x)]])
def test_a_checkpoint_is_no_larger_than_on_the_cpu(wrap, layers, device):
    model = tied_model(layers)
    size = saved_size(wrap(model.state_dict()))
    assert saved_size(to_device(wrap(to_device(model, device).state_dict()), CPU)) == size


@pytest.mark.parametrize("dtype", [None, HALF])
def test_a_tied_weight_is_copied_once(dtype, sim):
    state = tied_model().state_dict()
    moved, counts = transfers_during(lambda: to_device(state, 1, dtype=dtype))
    assert counts.up == 1
    assert moved["0.weight"] is not moved["1.weight"]
    assert moved["1.weight"].tolist() == state["1.weight"].to(dtype).tolist()
    assert moved._metadata == state._metadata


def test_keeping_the_dtype_of_one_name_keeps_the_tie(device):
    moved = to_device(tied_model().state_dict(), device, dtype=HALF, keep_dtype="1.weight")
    assert moved["0.weight"].dtype == torch.float32
    assert are_tied(*moved.values())


def test_a_skipped_name_stays_behind(device):
    moved = to_device(tied_model().state_dict(), device, skip_keys="0.weight")
    assert [weight.device for weight in moved.values()] == [CPU, device]


def test_extra_state_inside_one_is_tied_too(device):
    state = tied_model().state_dict()
    state["_extra_state"] = {"table": [state["0.weight"].detach()]}
    moved = to_device(state, device)
    assert are_tied(moved["0.weight"], moved["_extra_state"]["table"][0])


def test_two_state_dicts_of_one_model_become_separate(device):
    model = tied_model()
    best, last = to_device([model.state_dict(), model.state_dict()], device)
    assert not are_tied(best["0.weight"], last["0.weight"])


def test_a_mapping_without_metadata_is_no_state_dict(device):
    moved = to_device(collections.OrderedDict(tied_model().state_dict()), device)
    assert not are_tied(*moved.values())


def test_different_views_of_one_storage_keep_their_own_values(device):
    square, state = torch.view_as_complex(numbers(2, 2, 2)), nn.Module().state_dict()
    views = [square.detach(), square.t(), square[0], square[1], square.conj(), square.real]
    state.update(enumerate([*views, square.imag, square.conj().imag]))
    assert [t.tolist() for t in to_device(state, device).values()] == [
        t.tolist() for t in state.values()
    ]


def test_views_beside_a_state_dict_stay_separate(device):
    table = numbers()
    _, first, second = to_device([tied_model().state_dict(), table, table.detach()], device)
    assert not are_tied(first, second)
