"""A pytest plug-in: imports torchada after our code has been loaded and used."""

from importlib import import_module

from torch import nn

from placement import to_device


class WithItsOwnTo(nn.Linear):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


to_device(WithItsOwnTo(1, 1), "musa:0")
import_module("torchada")
