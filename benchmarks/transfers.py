"""What packing and prefetching gain on a real accelerator. Without one, it says so and stops."""

from __future__ import annotations

import statistics
import sys

import timing
import torch
from timing import microseconds, print_table, race, ratio

from placement import device_manager, get_device, prefetch, to_device


def compare(work: str, ours: str, theirs: str, names: dict[str, object]) -> list[str]:
    times = race({"ours": f"{ours}; finish()", "theirs": f"{theirs}; finish()"}, names)
    speed_up = ratio(times["theirs"], times["ours"])
    return [work, microseconds(times["ours"]), microseconds(times["theirs"]), str(speed_up)]


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return tensor.pin_memory()
    except RuntimeError:  # a stack with no pinned memory
        return tensor


def run(device: torch.device, large_bytes: int = 2**28, width: int = 4096) -> None:
    names: dict[str, object] = {
        "device": device,
        "finish": lambda: device_manager.synchronize(device),
        "to_device": to_device,
    }
    dtypes = (torch.float32, torch.int64, torch.bool)
    small = [torch.ones(1 + n % 64, 4, dtype=dtypes[n % 3]) for n in range(528)]
    large = [pinned(torch.ones(large_bytes // 16)) for _ in range(4)]
    link = pinned(torch.empty(large_bytes, dtype=torch.uint8))
    names |= {"small": small, "there": to_device(small, device), "large": large, "link": link}

    model = to_device(
        torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))), device
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    samples = [torch.randn(width, width) for _ in range(8)]
    workers = {"num_workers": 2, "persistent_workers": True, "pin_memory": True}
    loader, ahead = (torch.utils.data.DataLoader(samples, None, **workers) for _ in range(2))

    def epoch(batches: object) -> None:
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    names |= {"epoch": epoch, "loader": loader, "ahead": prefetch(ahead, device)}
    each = "[t.to({}) for t in {}]".format
    rows = [
        compare("528 small tensors up", "to_device(small, device)", each("device", "small"), names),
        compare("528 small tensors down", "to_device(there, 'cpu')", each("'cpu'", "there"), names),
        compare("a large pinned batch", "to_device(large, device)", "link.to(device)", names),
        compare(
            "an epoch with prefetch", "epoch(ahead)", "epoch(b.to(device) for b in loader)", names
        ),
    ]
    print_table(["Work", "Ours (µs)", "By hand (µs)", "Times faster"], rows)
    seconds = statistics.median(race({"link": "link.to(device); finish()"}, names)["link"])
    print(f"The link's pinned bandwidth, in one copy: {large_bytes / seconds / 1e9:.1f} GB/s.")
    print("For its own batch of 528, NVIDIA's ACCV-Lab copier reports 8.1 times per-tensor `.to`.")


if __name__ == "__main__":
    if "--rehearse" in sys.argv:  # the figures then mean nothing
        timing.ROUNDS = 2
        run(get_device(0), large_bytes=2**12, width=4)
    elif device_manager.backend in ("cpu", "sim"):
        print("There is no real accelerator, so packing and prefetch were not timed.")
    else:
        print(f"{device_manager.info(0).name}, torch {torch.__version__}\n")
        run(get_device(0))
