"""Loading data in other processes.

python examples/workers.py [fork|spawn]
"""

from __future__ import annotations

import multiprocessing
import sys

import torch
from torch.utils.data import DataLoader, Dataset

from placement import get_device, prefetch, to_device


class Squares(Dataset):
    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> dict[str, object]:
        # A worker may ask which device there is, and cast. It hands over CPU tensors, though.
        sample = {"x": torch.tensor(index**2, dtype=torch.float64), "bound_for": str(get_device())}
        return to_device(sample, "cpu", dtype=torch.float32)


def compute_in_child() -> None:
    total = to_device(torch.ones(3)).sum()
    print(f"a child computed {total.item():.0f} on {total.device}")


def main() -> None:
    context = multiprocessing.get_context(sys.argv[1] if len(sys.argv) > 1 else "spawn")

    # A forked child can use the device only if this process hasn't yet. A spawned one always can.
    child = context.Process(target=compute_in_child)
    child.start()
    child.join()

    loader = DataLoader(Squares(), batch_size=4, num_workers=2, multiprocessing_context=context)
    for batch in prefetch(loader):
        print(f"{batch['x'].tolist()} on {batch['x'].device}, bound for {batch['bound_for'][0]}")


if __name__ == "__main__":
    main()
