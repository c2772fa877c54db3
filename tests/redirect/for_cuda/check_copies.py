"""A move between the host and a card copies, and no other does."""

import copy

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader


def on_card():
    return torch.ones(2).cuda()


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x.to("cuda", torch.float32),
        lambda x: x.to(0),
        lambda x: x.to(on_card()),
        lambda x: x.to(on_card().device),
        lambda x: x.to((on_card() * 2).device),
        lambda x: x.to(copy.deepcopy(torch.device("cuda"))),
        lambda x: x.type(torch.cuda.FloatTensor),
        lambda x: x.pin_memory(),
        lambda x: torch.as_tensor(x, device="cuda"),
        lambda x: torch.as_tensor(x.numpy(), device="cuda"),
        lambda x: torch.cuda.FloatTensor(x.numpy()),
        lambda x: nn.DataParallel(nn.Identity(), [0])(x),
    ],
)
@pytest.mark.parametrize("make", [torch.ones, lambda n: torch.from_numpy(numpy.ones(n, "float32"))])
def test_a_write_on_the_card_leaves_the_hosts_tensor(move, make):
    tensor = make(2)
    move(tensor).zero_()
    assert tensor.tolist() == [1, 1]


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cpu(),
        lambda x: x.to("cpu"),
        lambda x: x.detach().to(torch.device("cpu")),
        lambda x: x.type(torch.FloatTensor),
        lambda x: torch.as_tensor(x, device="cpu"),
        lambda x: torch.from_numpy(x.numpy(force=True)),
    ],
)
@pytest.mark.parametrize("make", [on_card, lambda: on_card() * 1])
def test_a_write_on_the_host_leaves_the_cards_tensor(move, make):
    tensor = make()
    move(tensor).zero_()
    assert tensor.tolist() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [
        on_card,
        lambda: on_card()[:1],
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.ones(2, device=on_card().device),
        lambda: on_card().new_ones(2, device="cuda"),
        lambda: torch.cuda.FloatTensor([1]),
        lambda: nn.Linear(2, 2).cuda().weight,
        lambda: nn.BatchNorm1d(2, device="cuda").running_mean,
        lambda: torch.zeros_like(on_card(), requires_grad=True),
    ],
)
def test_what_is_on_the_card_is_not_copied_again(make):
    tensor = make()
    assert tensor.cuda() is tensor
    assert tensor.to("cuda:0") is tensor


@pytest.mark.parametrize("make", [lambda: on_card().cpu(), lambda: torch.ones(2, device="cpu")])
def test_what_is_on_the_host_is_not_copied_again(make):
    on_card()
    tensor = make()
    assert tensor.cpu() is tensor


def test_a_state_taken_on_the_host_is_not_trained():
    model = nn.Linear(1, 1).cuda()
    nn.init.ones_(model.weight)
    best = model.cpu().state_dict()
    nn.init.zeros_(model.cuda().weight)
    assert best["weight"].item() == 1


def test_a_moved_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model.cuda()
    assert model[0].weight is weight
    assert model[1].weight is weight


def test_a_moved_rnn_trains():
    model = nn.LSTM(2, 2).to("cuda")
    model(torch.ones(3, 2).cuda())[0].sum().backward()
    assert model.weight_ih_l0.grad.is_cuda


def test_gradients_flow_back_through_a_move():
    tensor = torch.ones(2, requires_grad=True)
    (tensor.cuda() * 3).cpu().sum().backward()
    assert tensor.grad.tolist() == [3, 3]


class BatchWithItsOwnPinning:
    def __init__(self, rows):
        self.rows, self.was_pinned = torch.stack(rows), False

    def pin_memory(self):
        self.rows, self.was_pinned = self.rows.pin_memory(), True
        return self


@pytest.mark.filterwarnings("error:.*pin_memory. argument")
def test_a_loader_that_pins_gives_copies():
    data = torch.zeros(2, 3)
    loader = DataLoader([{"x": row} for row in data], batch_size=None, pin_memory=True)
    for batch in loader:
        assert batch["x"].is_pinned() and not batch["x"].is_cuda
        batch["x"] += 1
    assert loader.pin_memory and data.sum() == 0


def test_a_loader_that_pins_calls_a_batchs_own_method():
    (batch,) = DataLoader(torch.ones(2, 3), 2, collate_fn=BatchWithItsOwnPinning, pin_memory=True)
    assert batch.was_pinned and batch.rows.is_pinned()


def test_a_collated_batch_of_one_is_pinned_and_apart_from_the_data():
    data = torch.zeros(1, 3)
    (batch,) = DataLoader(data, pin_memory=True)
    assert batch.add_(1).is_pinned() and not data.is_pinned() and data.sum() == 0
