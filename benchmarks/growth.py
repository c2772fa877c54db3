"""How the time of a move grows with its input. Ten times the size may cost fifteen times."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from timing import print_table, race, ratio
from torch import nn

from placement import PlacementWarning, place, to_device

GOAL = 15
Work = Callable[[], object]


def many_tensors(size: int) -> Work:
    batch = {group: {item: torch.ones(8) for item in range(10)} for group in range(size // 10)}
    return lambda: to_device(batch, "meta")


def deep_nesting(size: int) -> Work:
    chain: Any = []
    for _ in range(size):
        chain = [torch.ones(8), chain]
    return lambda: to_device(chain, "meta")


@place("meta")
class Part(nn.Linear):
    def __init__(self, table: object) -> None:
        super().__init__(1, 1)
        self.table = table


def placed_parts(size: int) -> Work:
    table = {number: [torch.ones(1)] for number in range(size)}
    return place("meta")(lambda: nn.ModuleList(Part(table) for _ in table))


def trainable_nodes(size: int) -> Work:
    root: dict[str, Any] = {}
    root["nodes"] = [{"x": torch.ones(2, requires_grad=True), "root": root} for _ in range(size)]
    return lambda: to_device((nn.Linear(1, 1), root), "meta")


class Sample:
    def __init__(self, table: object) -> None:
        self.x, self.table = torch.ones(2), table

    def to(self, device: torch.device) -> Sample:
        self.x = self.x.to(device)
        return self


def objects_with_a_to(size: int) -> Work:
    table = {number: [torch.ones(1)] for number in range(size)}
    samples = [Sample(table) for _ in table]
    return lambda: to_device(samples, "meta", dtype=torch.bfloat16)


class Result:
    def __init__(self, model: nn.Module) -> None:
        self.output, self.model = torch.ones(2), model


def heads(size: int) -> list[nn.Module]:
    backbone = nn.Sequential(*(nn.Linear(1, 1, device="meta") for _ in range(size)))
    return [nn.Sequential(backbone) for _ in range(size)]


def referred_to_modules(size: int) -> Work:
    results = [Result(model) for model in heads(size)]
    return lambda: to_device(results, "meta")


def unregistered_modules(size: int) -> Work:
    model = nn.Module()
    model.heads = heads(size)
    return lambda: to_device(model, "meta")


SHAPES = {
    "tensors in dicts": (many_tensors, 1000),
    "levels of nesting": (deep_nesting, 90),
    "placed parts that share a table": (placed_parts, 60),
    "trainable nodes that point to their root": (trainable_nodes, 60),
    "objects with their own `to` that share a table, under `dtype=`": (objects_with_a_to, 60),
    "referred-to modules that share a backbone": (referred_to_modules, 60),
    "unregistered modules that share a backbone": (unregistered_modules, 60),
}


def main() -> None:
    warnings.simplefilter("ignore", PlacementWarning)
    rows = []
    for name, (prepare, size) in SHAPES.items():
        work = {"small": prepare(size), "large": prepare(10 * size)}
        times = race({which: f"{which}()" for which in work}, work)
        found = ratio(times["large"], times["small"])
        verdict = " (missed)" if found.median > GOAL else ""
        rows.append([name, f"{size:,} to {10 * size:,}", str(found), f"{GOAL}{verdict}"])
    print_table(["Ten times as many", "Sizes", "Times the time", "Goal"], rows)


if __name__ == "__main__":
    main()
