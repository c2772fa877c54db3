"""A blocking upload waits once. The simulator runs a queued copy only when something waits."""

import pytest
import torch
from torch import nn

from placement import device_manager, place, to_device
from tests.move.things import Record, layer_with
from tests.support import Box, transfers_during


class WithItsOwnTo(nn.Sequential):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


def layers(kind=nn.Sequential):
    return kind(*(nn.LayerNorm(4) for _ in range(30)))


def trained():
    model = layers()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    return model, optimizer


def ones(count):
    return [torch.ones(2) for _ in range(count)]


THINGS = {
    "four tensors": lambda: ones(4),
    "an empty tensor last": lambda: [*ones(3), torch.ones(0)],
    "packed and large": lambda: [*ones(100), torch.ones(2**16), torch.ones(2**16)],
    "an object": lambda: Box(parts=ones(5)),
    "a model": layers,
    "a model with its own to": lambda: layers(WithItsOwnTo),
    "a model and its optimizer": trained,
}


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("thing", THINGS)
def test_a_blocking_upload_waits_once(thing, dtype, device):
    made = THINGS[thing]()
    _, counts = transfers_during(lambda: to_device(made, device, dtype=dtype))
    if counts is None:
        pytest.skip("only the simulator counts waits")
    assert counts.waits == 1


@pytest.mark.parametrize("thing", THINGS)
def test_a_non_blocking_upload_never_waits(thing, sim):
    made = [THINGS[thing]() for _ in range(8)]
    _, counts = transfers_during(lambda: [to_device(m, 0, non_blocking=True) for m in made])
    assert counts.waits == 0


def test_a_placed_model_waits_once(sim):
    assert transfers_during(place(layers))[1].waits == 1


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("holder", [list, lambda parts: Box(parts=parts), nn.ParameterList])
def test_the_source_may_be_overwritten_at_once(holder, count, streamed):
    sources = [tensor.pin_memory() for tensor in ones(count)]
    moved = to_device(holder(sources), streamed)
    for source in sources:
        source.zero_()
    assert torch.stack(list(getattr(moved, "parts", moved))).sum().item() == 2 * count


def test_any_stream_may_read_the_result(streamed):
    model = to_device(layers(), streamed)
    streams = torch.get_device_module(streamed)
    with streams.stream(streams.Stream(streamed)):
        assert model[0].weight.tolist() == [1, 1, 1, 1]


def test_an_own_to_may_reuse_what_it_has_sent(streamed):
    class Reusing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weights", torch.ones(2).pin_memory())
            self.table = torch.ones(2).pin_memory()

        def to(self, device):
            weights, table = self.weights, self.table.numpy()
            self.table = self.table.to(device)
            table[:] = 0
            super().to(device)
            weights.zero_()
            return self

    model = to_device(Reusing(), streamed)
    assert model.table.tolist() == [1, 1]
    assert model.weights.tolist() == [1, 1]


def test_an_own_to_may_copy_on_another_stream(streamed):
    streams = torch.get_device_module(streamed)

    class Aside(nn.Sequential):
        def to(self, device):
            self[0].to(device)
            with streams.stream(streams.Stream(streamed)):
                return super().to(device)

    assert to_device(layers(Aside), streamed)[-1].weight.tolist() == [1, 1, 1, 1]


def test_a_failure_at_the_wait_rolls_back(sim, monkeypatch):
    class Failing:
        def synchronize(self):
            raise RuntimeError("the copy failed")

    monkeypatch.setattr(torch.sim, "current_stream", lambda device: Failing())
    model = layers()
    with pytest.raises(RuntimeError, match="the copy failed"):
        to_device(model, 0)
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_a_tensor_alone_waits_unless_it_is_non_blocking(sim):
    source = torch.ones(2).pin_memory()
    queued, counts = transfers_during(lambda: to_device(source, 1, non_blocking=True))
    assert counts.waits == 0
    device_manager.synchronize(1)
    moved = to_device(source, 1)
    source.zero_()
    assert queued.tolist() == moved.tolist() == [1, 1]


@pytest.mark.parametrize("holder", [Box, Record, layer_with])
def test_a_non_blocking_download_still_waits(holder, device):
    there = to_device(holder(x=torch.ones(2)), device)
    assert to_device(there, "cpu", non_blocking=True).x.tolist() == [1, 1]
