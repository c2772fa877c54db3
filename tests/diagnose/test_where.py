import queue
import re

import pytest
import torch
from torch import nn

from placement import (
    DeviceManager,
    PlacementError,
    device_manager,
    device_of,
    place,
    to_device,
    where,
)
from tests.cuda.stand_ins import Card
from tests.fakes import stacks
from tests.support import CPU, Box, numbers

HOSTILE = "<script>[bold red]\x1b[2J\n\u202e"


def test_a_row_for_each_tensor(sim):
    layer = to_device(nn.Linear(3, 2), 1)
    rows = {row.path: tuple(row)[1:] for row in where({"net": layer, "ids": [torch.arange(4)]})}
    assert rows == {
        'batch["net"].weight': (sim[1], torch.float32, (2, 3), 24),
        'batch["net"].bias': (sim[1], torch.float32, (2,), 8),
        'batch["ids"][0]': (CPU, torch.int64, (4,), 32),
    }


def test_gradients_and_plain_attributes_have_rows():
    layer = nn.Linear(3, 1, bias=False)
    layer.scale = numbers()
    layer(numbers()).backward()
    assert {row.path for row in where(layer)} == {
        "model.weight",
        "model.weight.grad",
        "model.scale",
    }


def test_unusual_tensors_have_sizes():
    rows = where([torch.eye(3).to_sparse(), nn.LazyLinear(2, bias=False)])
    assert sorted(row.nbytes for row in rows) == [0, 3 * 4 + 6 * 8]


def test_thousands_of_tensors_print_on_one_screen_with_the_stray_on_top(sim):
    batch = to_device([numbers() for _ in range(3000)], 0)
    batch[2500] = numbers()
    lines = str(where(batch)).splitlines()
    assert len(lines) < 24 and lines[1].split()[:2] == ["sim:0", "2,999"]
    assert lines[5].startswith("batch[2500]") and lines[5].endswith("stray")


def test_device_of_names_the_odd_ones_out(sim):
    model = to_device(nn.Linear(2, 2), 0)
    model.tables = [numbers() for _ in range(7)]
    with pytest.raises(PlacementError, match=r"on sim:0, but model\.tables\[0\] is on cpu.*2 more"):
        device_of(model)
    with pytest.raises(PlacementError, match="no tensors"):
        device_of({"id": 1})


def test_stale_optimizer_state_is_named_by_its_parameter(sim):
    model = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.Adagrad(model.parameters())
    to_device(model, 0)
    with pytest.raises(PlacementError, match=r'state\[batch\[0\]\.weight\]\["sum"\] is on cpu\. '):
        device_of((model, optimizer))


def test_keys_and_device_names_stay_text(monkeypatch):
    stacks.cuda(monkeypatch, [Card(HOSTILE)])
    holder = nn.Module()
    setattr(holder, HOSTILE, numbers())
    report, printed = where([{HOSTILE: numbers()}, holder]), []
    printer = type("Printer", (), {"text": staticmethod(printed.append)})
    device_manager._repr_pretty_(printer, False)
    for html in (report._repr_html_(), device_manager._repr_html_()):
        assert "&lt;script&gt;" in html and "<script" not in html and html.isprintable()
    for text in (str(report), *printed):
        assert "<script>[bold red]" in text and text.replace("\n", "").isprintable()


def test_the_repr_of_a_manager_reads_no_hardware():
    assert repr(DeviceManager(backend="musa")) == "<DeviceManager backend='musa'>"


def test_what_a_move_leaves_is_shown_and_marked(sim):
    class Handle(Box):
        def __del__(self):
            pass

    parent = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    layer = parent[0]
    layer.schedule, layer.handle = Box(alphas=[numbers()]), Handle(table=numbers())
    layer.owners, layer.weight.scale = [parent], numbers()
    report = where(to_device(layer, 0))
    assert {row.path: row.device for row in report} == {
        "model.weight": sim[0],
        "model.weight.scale": CPU,
        "model.schedule.alphas[0]": CPU,
        "model.handle.table": CPU,
        "model.owners[0].1.weight": CPU,
    }
    assert str(report).count("left by a move") == report._repr_html_().count("left by a move") == 4
    assert device_of(layer) == sim[0]


@pytest.mark.filterwarnings("ignore")
def test_packed_quantised_weights_are_shown():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
    report = where(model)
    assert (torch.qint8, (2, 4)) in {(row.dtype, row.shape) for row in report}
    assert "left by a move" in str(report)


def test_a_tensor_in_a_modules_queue_is_shown():
    model = nn.Module()
    model.pending = queue.Queue()
    model.pending.put(numbers())
    assert [row.path for row in where(model)] == ["model.pending.queue[0]"]


def test_a_part_that_was_placed_on_purpose_is_no_stray(sim):
    @place(1)
    class Head(nn.Sequential):
        pass

    @place(0, skip_keys="counts")
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.counts = nn.Linear(2, 2), numbers()
            self.head = Head(nn.Linear(2, 2), nn.Linear(2, 2))
            self.tail = place(1)(lambda: nn.Linear(2, 2))()

    net = Net()
    assert "stray" not in str(where(net))
    net.head.table = numbers()
    assert re.findall(r"^(\S+) .*stray$", str(where(net)), re.MULTILINE) == ["net.head.table"]
    with pytest.raises(PlacementError, match="several devices"):
        device_of(net)


def test_printed_paths_start_with_the_callers_name():
    encoder = nn.Linear(2, 2, bias=False)
    assert "\nencoder.weight " in str(where(encoder))
    assert [row.path for row in where(encoder)] == ["model.weight"]


@pytest.mark.parametrize("error", [TypeError, AttributeError, NotImplementedError])
def test_a_subclass_may_hide_its_storage(error, sim):
    class Packed(torch.Tensor):
        def untyped_storage(self):
            raise error

    report = where([torch.ones(3, device=sim[0]).as_subclass(Packed)])
    assert [(row.device, row.nbytes) for row in report] == [(sim[0], 12)]
    assert "12 B" in repr(report)
