"""XPU pins a block for each queued upload of pageable memory, so a blocking move queues none."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from placement import get_device, to_device
from placement._select.chooser import global_chooser
from tests.fakes import stacks
from tests.support import Box


class Uploads(TorchDispatchMode):
    """Notes whether each upload is queued."""

    def __init__(self):
        super().__init__()
        self.queued = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            self.queued.add(kwargs.get("non_blocking", False))
        return func(*args, **(kwargs or {}))


class WithItsOwnTo(nn.Linear):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


def tensors(count):
    return [torch.ones(2) for _ in range(count)]


THINGS = {
    "a few tensors": lambda: tensors(3),
    "many tensors": lambda: tensors(100),
    "an object": lambda: Box(parts=tensors(3)),
    "a model": lambda: nn.Linear(2, 2),
    "a model with its own to": lambda: WithItsOwnTo(2, 2),
}


@pytest.fixture
def xpu(sim, monkeypatch):
    """Intel's backend, whose tensors and streams the simulator supplies."""
    stacks.xpu(monkeypatch)
    for name in ("Stream", "Event", "device", "stream", "current_stream"):
        monkeypatch.setattr(torch.xpu, name, getattr(torch.sim, name))
    monkeypatch.setattr(global_chooser.device("xpu:0"), "torch_device", sim[0])
    assert get_device("xpu:0") == sim[0]
    return "xpu:0"


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("thing", THINGS)
def test_uploads_are_queued_only_on_request(thing, non_blocking, xpu):
    made = THINGS[thing]()
    with Uploads() as uploads:
        to_device(made, xpu, non_blocking=non_blocking)
    assert (True in uploads.queued) == non_blocking
    assert uploads.queued
