"""A user's placed classes, of which the pickles hold instances."""

import dataclasses

import torch
from torch import nn

from placement import place


@place("cpu", dtype=torch.float64, skip_keys="counts")
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.counts = nn.Linear(2, 1), torch.zeros(2)
        nn.init.ones_(self.layer.weight)
        nn.init.ones_(self.layer.bias)

    def forward(self, x):
        return self.layer(x)


class Scale(nn.Module):
    @place("cpu")
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([2.0]))


@place("cpu")
@dataclasses.dataclass
class Agent:
    table: torch.Tensor


@place(device="cpu", dtype=torch.bfloat16, keep_dtype="positions")
class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.positions = torch.tensor([257.0, 999.0])
        nn.init.ones_(self.weight)
        nn.init.ones_(self.bias)


@place(1, dtype=torch.float16, skip_keys="counts", keep_dtype="scale")
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
        self.head.weight = nn.init.ones_(self.tokens.weight)
        self.scale, self.counts = torch.tensor([2049.0]), torch.zeros(3)

    def forward(self, tokens):
        return self.head(self.tokens(tokens)) * self.scale
