"""The random state on an outside backend, whose functions may take no device or do nothing."""

from types import SimpleNamespace

import pytest
import torch

from placement._core.rng import restore_state, saved_state
from placement.vendors.generic import Generic
from tests.support import warns_once


@pytest.fixture
def device_with(monkeypatch):
    def make(**functions):
        monkeypatch.setattr(torch, "xla", SimpleNamespace(**functions), raising=False)
        backend = Generic("xla")  # a name that torch knows without a package
        backend.set_count(2)
        return backend.devices[1]

    return make


def test_a_stub_is_a_generator_that_cannot_be_read(device_with):
    """google/torchax: torchax/device_module.py."""

    def nothing():
        return []

    device = device_with(get_rng_state=nothing, set_rng_state=lambda new_state, device: None)
    state, drawn = saved_state(device), torch.rand(2)
    with warns_once("cannot be read"):
        restore_state(device, state)
    assert torch.rand(2).equal(drawn)


def test_functions_that_take_no_device_are_given_none(device_with):
    restored = []
    device = device_with(get_rng_state=lambda: 7, set_rng_state=restored.append)
    restore_state(device, saved_state(device))
    assert restored == [7]


def test_functions_that_take_a_device_are_given_its_index(device_with):
    restored = {}
    device = device_with(
        get_rng_state=lambda device=0: device + 7, set_rng_state=restored.setdefault
    )
    restore_state(device, saved_state(device))
    assert restored == {8: 1}
