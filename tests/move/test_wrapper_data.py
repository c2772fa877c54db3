"""A wrapper on `meta` that names another device has data, so it is no empty template."""

import pytest
from torch import nn

from placement import place, to_device
from tests.move.wrapper_device import WrappingMode
from tests.support import CPU, numbers


@pytest.fixture
def wrapping(sim):
    with WrappingMode():
        yield sim[0]


def test_a_model_comes_back(wrapping):
    model = nn.Linear(2, 2)
    values = model.weight.tolist()
    assert to_device(model.to(wrapping), CPU).weight.tolist() == values


def test_a_plain_attribute_comes_back(wrapping):
    model = nn.Module()
    model.mask = numbers().to(wrapping)
    assert to_device(model, CPU).mask.device == CPU


def test_what_a_factory_has_put_there_is_placed(wrapping):
    assert place(CPU)(lambda: nn.Linear(2, 2).to(wrapping))().weight.device == CPU
