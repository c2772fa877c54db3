"""A training step on the simulator, beside the same step on the CPU. Run it under the command."""

from __future__ import annotations

from collections.abc import Callable

import torch
from timing import microseconds, print_table, race, ratio
from torch import nn

OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}


def step_on(device: torch.device | str, optimizer_name: str) -> Callable[[], None]:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*layers).to(device)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=1e-4)
    inputs, labels = torch.randn(32, 64).to(device), torch.randint(10, (32,)).to(device)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def main() -> None:
    torch.set_num_threads(1)
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise SystemExit("Run this under `placement simulate`.")
    rows = []
    for name in OPTIMIZERS:
        steps = {"cpu": step_on("cpu", name), "simulated": step_on(device, name)}
        times = race({where: f"{where}()" for where in steps}, steps)
        slowdown = str(ratio(times["simulated"], times["cpu"]))
        rows.append([f"`{device}`", name, *map(microseconds, times.values()), slowdown])
    print_table(["Device", "Optimizer", "CPU (µs)", "Simulator (µs)", "Ratio"], rows)


if __name__ == "__main__":
    main()
