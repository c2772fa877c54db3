"""Parameters stay the same objects on a device whose tensors are of another class."""

import pytest
import torch
from torch import nn

from placement import to_device
from tests.move.wrapper_device import Wrapper, WrappingMode
from tests.support import CPU


class WithItsOwnTo(nn.Sequential):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


class Refusing(nn.Module):
    def to(self, device):
        raise ValueError("no")


@pytest.fixture
def wrapping(sim):
    with WrappingMode():
        yield sim[0]


@pytest.fixture(params=[nn.Sequential, WithItsOwnTo])
def model(request):
    model = request.param(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    model[0].weight.note = "mine"
    return model


def facts(weight):
    return type(weight), weight.device, weight.dtype, weight.requires_grad, weight.tolist()


def test_a_tie_holds(model, wrapping):
    weight = model[0].weight
    to_device(model, wrapping)
    assert model[0].weight is model[1].weight is weight


def test_a_parameter_takes_the_devices_class(model, wrapping):
    values = model[0].weight.tolist()
    weight = to_device(model, wrapping)[0].weight
    assert facts(weight) == (Wrapper, wrapping, torch.float32, True, values)
    assert isinstance(weight, nn.Parameter)
    assert weight.note == "mine"


def test_a_round_trip_leaves_nothing_of_that_class(model, wrapping):
    weight, before = model[0].weight, facts(model[0].weight)
    to_device(to_device(model, wrapping), CPU)
    assert model[1].weight is weight
    assert facts(weight) == before
    assert vars(weight) == {"note": "mine"}


@pytest.mark.parametrize(("start", "end"), [("cpu", 0), (0, 0), (0, "cpu")])
def test_a_failed_move_is_undone(start, end, model, wrapping):
    before = facts(to_device(model, start)[0].weight)
    with pytest.raises(ValueError, match="no"):
        to_device([WithItsOwnTo(model), Refusing()], end, dtype=torch.bfloat16)
    assert facts(model[1].weight) == before
