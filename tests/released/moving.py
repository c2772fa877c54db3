"""What the tests of the tables in docs/moves.md share."""

import dataclasses
import gc

import torch
from torch import nn

from placement import DeviceManager, device_manager
from placement.vendors import Vendor
from tests.support import numbers, start_simulator

HALF, SINGLE = torch.bfloat16, torch.float32


@dataclasses.dataclass
class Record:
    x: object
    y: object = None


class Failing(nn.Module):
    """Passed last, it fails a move after the other modules have been changed."""

    def __init__(self, error=ValueError):
        super().__init__()
        self.error = error

    def to(self, device):
        raise self.error


class WithoutFloat64(Vendor):
    name, device_type, has_float64 = "narrow", "sim", False


def manager_without_float64():
    start_simulator()
    return DeviceManager(vendors=[WithoutFloat64()])


def kind_of(tensor):
    return tensor.device, tensor.dtype


def layer_with(**attributes):
    layer = nn.Linear(3, 3)
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def inexact():
    """A tensor that bfloat16 rounds."""
    return torch.tensor([257.0])


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def trained(**options):
    """A layer with gradients, and its Adam after one step."""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    model(numbers()).backward()
    optimizer.step()
    return model, optimizer


def bytes_in_use(device):
    free, total = device_manager.memory(device)
    return total - free


def leave_room(device, size, **settings):
    """Shrink the simulated devices until `device` has `size` bytes free."""
    gc.collect()
    start_simulator(memory=bytes_in_use(device) + size, **settings)
