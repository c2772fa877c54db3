"""torchada and Ascend's transfer_to_npu replace parts of torch, perhaps after our first move."""

import functools

import pytest
import torch
from torch import nn

from placement import device_of, get_device, to_device
from tests.support import numbers

HALF = torch.bfloat16


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def lookalike(cls):
    class Meta(type):
        def __instancecheck__(_, instance):
            return isinstance(instance, cls)

        def __call__(_, *args, **kwargs):
            return cls(*args, **kwargs)

    return Meta(cls.__name__, (), {})


@pytest.fixture(params=[lookalike, wrapped], ids=["a class", "a function"])
def patched(request, device, monkeypatch):
    to_device(Forwarding(), device)
    torch.optim.Adam(Forwarding().parameters())  # which imports more of torch
    monkeypatch.setattr(torch.Tensor, "to", wrapped(torch.Tensor.to), raising=False)
    monkeypatch.setattr(nn.Module, "to", wrapped(nn.Module.to))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "device", request.param(torch.device))
        yield device


class Forwarding(nn.Linear):
    def __init__(self, **buffers):
        super().__init__(3, 1)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


def test_a_complex_buffer_is_not_cast(patched):
    model = to_device(Forwarding(turns=torch.tensor([1 + 2j])), patched, dtype=HALF)
    assert model.turns.tolist() == [1 + 2j]


def test_keep_dtype_holds(patched):
    model = Forwarding(positions=torch.tensor([1001.0]))
    assert to_device(model, patched, dtype=HALF, keep_dtype="positions").positions.item() == 1001


def test_an_optimizers_state_follows(patched):
    model = Forwarding()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.state[model.weight]["momentum_buffer"] = numbers(1, 3)
    assert device_of(to_device((model, optimizer), patched)) == patched


def test_what_is_there_already_is_not_copied(patched):
    batch = to_device([nn.Parameter(numbers())], patched)
    assert to_device(batch, patched) is batch


def test_a_tensordict_knows_its_device(patched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "device", type(patched))
        batch = pytest.importorskip("tensordict").TensorDict({"x": numbers()}, [3], device="cpu")
    assert to_device(batch, patched).device == patched


def test_a_device_is_still_an_id(patched):
    assert get_device(numbers().to(patched).device) == patched
