"""Small objects to move, which several test files share."""

import dataclasses
import gc

import torch
from torch import nn

from placement import device_manager
from tests.support import start_simulator

HALF, SINGLE = torch.bfloat16, torch.float32


@dataclasses.dataclass
class Record:
    x: object
    y: object = None


def kind_of(tensor):
    return tensor.device, tensor.dtype


def layer_with(**attributes):
    layer = nn.Linear(3, 3)
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def bytes_in_use(device):
    free, total = device_manager.memory(device)
    return total - free


def filling_a_device(keep_parameters=True):
    """Return a model, and its device, which has room for the casts of only two of its layers."""
    device = start_simulator(keep_parameters=keep_parameters)[1]
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8))).to(device)
    gc.collect()
    memory = bytes_in_use(device) + model[0].weight.nbytes
    start_simulator(memory=memory, keep_parameters=keep_parameters)
    return model, device
