"""A module's plain attribute that shares memory with a weight or another attribute still does."""

import random

import pytest
import torch
from torch import nn

from placement import device_of, to_device
from tests.support import CPU, numbers, transfers_during, warns_once

HALF = torch.bfloat16


class Plain(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 2)


class DeviceOnly(Plain):
    def to(self, device):
        return super().to(device)


class SendingItsView(Plain):
    def _apply(self, fn, recurse=True):
        self.views = [fn(view) for view in self.views]
        return super()._apply(fn, recurse)


class ChannelsLast(Plain):
    def to(self, *args):
        return super().to(*args, memory_format=torch.channels_last)


def overwrite(tensor):
    with torch.no_grad():
        tensor.copy_(numbers(*tensor.shape))


def random_view(rng, may_reshape):
    """Return a function that takes the same view of any tensor of that shape."""
    steps = [
        lambda t: t.transpose(0, -1),
        lambda t: t[-1:],
        lambda t: t[..., ::2],
        lambda t: t[None].expand(2, *t.shape)[1:],
        lambda t: t[0] if t.dim() > 1 else t,
        lambda t: t.diagonal() if t.dim() > 1 else t,
    ]
    chosen = [lambda t: t.view(8, 8)] * (may_reshape and rng.random() < 0.5)
    chosen += rng.choices(steps, k=rng.randint(0, 3))

    def take(tensor):
        for step in chosen:
            tensor = step(tensor)
        return tensor

    return take


@pytest.mark.parametrize("dtype", [None, HALF])
@pytest.mark.parametrize("kind", [Plain, DeviceOnly, SendingItsView, ChannelsLast])
def test_views_of_a_weight_see_later_writes(kind, dtype, device):
    rng, model = random.Random(0), kind()
    takes = [random_view(rng, may_reshape=kind is not ChannelsLast) for _ in range(40)]
    model.views = [take(model.weight.detach()) for take in takes]
    overwrite(to_device(model, device, dtype=dtype).weight)
    assert [v.tolist() for v in model.views] == [
        take(numbers(4, 4, 2, 2)).tolist() for take in takes
    ]
    assert {(view.device, view.dtype) for view in model.views} == {(device, model.weight.dtype)}


def test_a_view_is_not_copied_and_comes_back_as_a_view(device):
    model = nn.Linear(4, 4, bias=False)
    model.row = model.weight.detach()[1]
    _, counts = transfers_during(lambda: to_device(model, device))
    assert counts is None or counts.up == 1
    overwrite(to_device(model, CPU, dtype=HALF).weight)
    assert model.row.tolist() == [5, 6, 7, 8]


@pytest.mark.filterwarnings("ignore:.*live autograd graph:placement.PlacementWarning")
def test_gradients_flow_through_a_view_that_has_them(device):
    model = nn.Linear(2, 2, bias=False)
    model.row = model.weight[1]
    to_device(model, device, dtype=HALF).row.sum().backward()
    assert model.weight.grad.tolist() == [[0, 0], [1, 1]]


def test_views_of_an_attribute_keep_its_dtype(device):
    model = nn.Sequential(nn.Linear(1, 1))
    model.caches = {"all": torch.zeros(2, 3)}
    model[0].keys, model[0].values = model.caches["all"]
    overwrite(to_device(model, device, dtype=HALF).caches["all"])
    assert (model[0].values.tolist(), model[0].values.dtype) == ([4, 5, 6], torch.float32)


def test_a_buffers_views_and_second_name_follow_it(device):
    model = nn.BatchNorm1d(3)
    model.same, model.tail = model.running_mean, model.running_mean[1:]
    assert to_device(model, device).same is model.running_mean
    overwrite(to_device(model, device, dtype=HALF).running_mean)
    assert model.tail.tolist() == [2, 3]


@pytest.mark.parametrize("as_a_buffer", [lambda t: t, lambda t: t[:, None], torch.detach])
def test_a_table_that_is_also_a_buffer_keeps_its_dtype(as_a_buffer, device):
    model = nn.Module()
    model.original = torch.tensor([999.0])
    model.register_buffer("angles", as_a_buffer(model.original))
    to_device(model, device, dtype=HALF)
    assert (model.angles.item(), model.original.item(), device_of(model)) == (1000, 999, device)


def test_attributes_that_overlap_still_do(sim):
    model, whole = nn.Module(), torch.zeros(4)
    model.head, model.tail = whole[:3], whole[1:]
    overwrite(to_device(model, 0).head)
    assert model.tail.tolist() == [2, 3, 0]


def test_two_columns_do_not_bring_their_table(sim):
    model = nn.Module()
    model.first, model.second, *_ = numbers(8, 100).unbind(1)
    assert to_device(model, 0).second.untyped_storage().nbytes() == 8 * 4


@pytest.mark.parametrize("dtype", [None, HALF])
def test_weights_that_are_parts_of_a_flat_attribute_still_are(dtype, sim):
    model = nn.Linear(2, 1)
    model.flat, weight = torch.zeros(3), model.weight
    model.weight.data, model.bias.data = model.flat[:2].view(1, 2), model.flat[2:]
    overwrite(to_device(model, 0, dtype=dtype).flat)
    assert (weight.tolist(), model.bias.tolist(), weight.device) == ([[1, 2]], [3], sim[0])


def test_a_table_is_not_cast_because_a_buffer_is_part_of_it(device):
    model = nn.Module()
    model.table = torch.tensor([1.0, 999.0])
    model.register_buffer("first", model.table[:1])
    assert to_device(model, device, dtype=HALF).table.tolist() == [1, 999]


def test_options_come_before_following(sim):
    model = nn.Linear(2, 2)
    model.kept, model.with_skipped = model.weight.detach()[0], model.bias.detach()[1:]
    to_device(model, 0, dtype=HALF, keep_dtype="kept", skip_keys="bias")
    assert (model.kept.device, model.kept.dtype) == (sim[0], torch.float32)
    assert model.with_skipped.data_ptr() == model.bias[1:].data_ptr()


def test_a_view_of_the_bytes_follows_a_move_and_warns_of_a_cast(sim):
    model = nn.Linear(2, 2)
    model.bits = model.weight.detach()[1].view(torch.uint8)
    assert to_device(model, 0).bits.data_ptr() == model.weight[1].data_ptr()
    with warns_once(r"model\.bits was a view"):
        to_device(model, 1, dtype=HALF)
    assert device_of(model) == sim[1]


def test_a_failed_move_leaves_the_views(device):
    class Interrupting(nn.Linear):
        def to(self, device):
            raise KeyboardInterrupt

    model = nn.Sequential(Interrupting(2, 2))
    model.row = model[0].weight.detach()[1]
    with pytest.raises(KeyboardInterrupt):
        to_device(model, device, dtype=HALF)
    overwrite(model[0].weight)
    assert model.row.tolist() == [3, 4]


class Gain(nn.Parameter):
    pass


class Row(torch.Tensor):
    pass


@pytest.mark.parametrize("dtype", [None, HALF])
def test_subclasses_and_views_that_were_taken_without_gradients_follow_too(dtype, sim):
    model = nn.Module()
    model.weight = Gain(torch.zeros(2, 2))
    model.register_buffer("first", model.weight.data[0])
    model.row = model.weight.data[0].as_subclass(Row)
    with torch.no_grad():
        model.other = model.weight[1]
    overwrite(to_device(model, 0, dtype=dtype).weight)
    assert (type(model.row), model.row.tolist(), model.other.tolist()) == (Row, [1, 2], [3, 4])
