"""A move keeps the old data until it ends, so that it can be undone."""

import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from placement import to_device
from tests.move.things import HALF, bytes_in_use, filling_a_device, kind_of
from tests.support import CPU, start_simulator, transfers_during


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_old_data_is_kept_until_the_call_ends(keep_parameters):
    device, seen = start_simulator(keep_parameters=keep_parameters)[1], []

    class Watching(nn.Module):
        def to(self, target):
            seen.append(bytes_in_use(device))

    model = nn.Sequential(nn.Linear(64, 64, bias=False), Watching()).to(device)
    gc.collect()
    before = bytes_in_use(device)
    to_device(model, CPU)
    assert seen == [before]
    assert bytes_in_use(device) == before - model[0].weight.nbytes


def test_what_an_own_to_frees_is_kept_until_the_call_ends(sim):
    seen = []

    class Dropping(nn.Linear):
        def to(self, device):
            self.cache = None
            seen.append(bytes_in_use(sim[1]))
            return super().to(device)

    layer = Dropping(1, 1)
    layer.cache = torch.ones(1024, device=sim[1])
    gc.collect()
    before = bytes_in_use(sim[1])
    to_device(layer, sim[0])
    assert seen == [before]
    assert bytes_in_use(sim[1]) == before - 4096


def test_a_cast_on_the_cpu_holds_both_copies():
    seen = []

    class Watching(nn.Module):
        def to(self, device):
            seen.append((model[0].weight.dtype, old.expired()))

    model = nn.Sequential(nn.Linear(1, 1), Watching())
    old = StorageWeakRef(model[0].weight.untyped_storage())
    to_device(model, CPU, dtype=HALF)
    assert seen == [(HALF, False)]
    gc.collect()
    assert old.expired()


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_old_data_waits_on_the_host_if_a_cast_needs_its_room(keep_parameters):
    model, device = filling_a_device(keep_parameters)
    _, counts = transfers_during(lambda: to_device(model, device, dtype=HALF))
    assert counts.down > 0
    assert {kind_of(layer.weight) for layer in model} == {(device, HALF)}
