"""Epochs from one worker: the CPU time of all processes for a batch, by each way of loading."""

from __future__ import annotations

import importlib.util
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from multiprocessing import active_children
from typing import Any

import numpy as np
import psutil
import torch
from timing import print_table, ratio, two_digits
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset

from placement import get_device, prefetch
from placement.testing import simulate

BATCHES, EPOCHS = 24, 5


class Made(Dataset):
    def __init__(self, make: Callable[[int], Any], length: int) -> None:
        self.make, self.length = make, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


@cache
def pictures(dtype: torch.dtype) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(256, (16, 3, 224, 224), generator=seeded).to(dtype)


def image(dtype: torch.dtype, index: int) -> tuple[torch.Tensor, int]:
    """Already decoded, so that only the loading is timed."""
    return pictures(dtype)[index % 16], index


@cache
def jpeg() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    coarse = Image.fromarray(pictures(torch.uint8)[0, :, :28, :28].permute(1, 2, 0).numpy())
    coarse.resize((500, 375)).save(file, "JPEG", quality=90)
    return file.getvalue()


def decoded(index: int) -> tuple[torch.Tensor, int]:
    from PIL import Image

    pixels = np.array(Image.open(io.BytesIO(jpeg())).resize((224, 224), Image.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().div(255), index


def stacked(samples: list[Any]) -> list[torch.Tensor]:
    images, labels = zip(*samples, strict=True)
    return [torch.stack(images), torch.tensor(labels)]


def detection_sample(index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """As in torchvision's detection tutorial, with images of COCO's sizes."""
    objects = 1 + index % 9
    return torch.full((3, 400 + index * 37 % 240, 480 + index * 53 % 160), float(index)), {
        "boxes": torch.ones(objects, 4),
        "labels": torch.ones(objects, dtype=torch.int64),
        "area": torch.ones(objects),
        "iscrowd": torch.zeros(objects, dtype=torch.int64),
        "image_id": torch.tensor([index]),
    }


def transposed(samples: list[Any]) -> list[Any]:
    return list(zip(*samples, strict=True))


def small(count: int, index: int) -> list[torch.Tensor]:
    dtypes = (torch.float32, torch.int64, torch.bool)
    return [torch.ones(1 + n % 64, 4, dtype=dtypes[n % 3]) for n in range(count)]


def graphs() -> Callable[..., DataLoader]:
    from torch_geometric.datasets import FakeHeteroDataset
    from torch_geometric.loader import DataLoader as GraphLoader

    dataset = FakeHeteroDataset(8 * BATCHES, 4, 12, avg_num_nodes=30, edge_dim=4)
    return partial(GraphLoader, list(dataset), 8)


class ByHand:
    def __init__(self, batches: Iterable[Any], device: torch.device) -> None:
        self.batches, self.device = batches, device

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches:
            if hasattr(batch, "to"):
                yield batch.to(self.device)
            else:
                yield tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), batch)


def with_spdl(make: Callable[..., DataLoader]) -> Iterable[Any]:
    """Its own subprocess and its pool of shared memory, around the same samples and collation."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    arena = SharedMemorySegmentPool(64 * 2**20, 8)
    return iterate_in_subprocess(make, mp_context="fork", daemon=True, arena=arena)


class OneCopy:
    """The limit: this process makes each sample, and copies it once into memory that is there."""

    def __init__(self, loader: DataLoader) -> None:
        self.samples = DataLoader(loader.dataset, loader.batch_size, collate_fn=list)
        self.memory = torch.ones(64 * 2**20, dtype=torch.uint8)

    def __iter__(self) -> Iterator[torch.Tensor]:
        for samples in self.samples:
            end = 0
            for picture, _ in samples:
                start, end = end, end + picture.nbytes
                self.memory[start:end].view(picture.dtype).copy_(picture.flatten())
            yield self.memory[:end]


def tensors_in(batch: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(batch.to_dict() if hasattr(batch, "to_dict") else batch)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def cpu_seconds() -> float:
    """Linux gives each process a clock that is finer than its ticks."""
    if sys.platform != "linux":
        spent = (psutil.Process(child.pid).cpu_times() for child in active_children())
        return time.process_time() + sum(each.user + each.system for each in spent)
    clocks = ((~child.pid << 3) | 2 for child in active_children())
    return time.process_time() + sum(map(time.clock_gettime, clocks))


def read_each_page(batch: Any) -> None:
    """Touch the memory of the batch's images, as a step would."""
    for tensor in tensors_in(batch):
        if tensor.is_cpu and tensor.nbytes > 2**16:
            tensor.view(-1)[:: 4096 // tensor.itemsize].sum()


def milliseconds_a_batch(batches: Iterable[Any], has_images: bool) -> float:
    start = cpu_seconds()
    for batch in batches:
        if has_images:
            read_each_page(batch)
    return (cpu_seconds() - start) / BATCHES * 1e3


def check_equal(ours: Iterable[Any], theirs: Iterable[Any]) -> None:
    for one, other in zip(ours, theirs, strict=True):
        assert all(map(torch.equal, tensors_in(one), tensors_in(other)))


def row(
    work: str, make: Callable[..., DataLoader], goal: object, *, has_images: bool = True
) -> list[str]:
    device = get_device()
    plain, mine = (make(num_workers=1, persistent_workers=True) for _ in range(2))
    ways = {"plain": ByHand(plain, device), "ours": prefetch(mine, device)}
    if has_images and device.type == "cpu":
        if importlib.util.find_spec("spdl"):
            ways["spdl"] = with_spdl(make)
        ways["limit"] = OneCopy(plain)
    for name in ways.keys() - {"plain", "limit"}:
        check_equal(ways[name], ways["plain"])  # which also starts the workers
    rounds = [
        {name: milliseconds_a_batch(way, has_images) for name, way in ways.items()}
        for _ in range(EPOCHS)
    ]
    times = {name: [each[name] for each in rounds] for name in ways}
    median, low, high = map(two_digits, ratio(times["plain"], times["ours"]))
    shown = {name: two_digits(statistics.median(each)) for name, each in times.items()}
    cells = [shown.get(name, "-") for name in ("plain", "ours", "spdl", "limit")]
    return [work, *cells, f"{median} ({low} to {high})", str(goal)]


def main() -> None:
    def of(make: Callable[[int], Any], size: int | None, **options: Any) -> Any:
        return partial(DataLoader, Made(make, (size or 1) * BATCHES), size, **options)

    torch.set_num_threads(1)
    floats, bytes_ = partial(image, torch.float32), partial(image, torch.uint8)
    rows = [
        row("64 images, float32", of(floats, 64), 5),
        row("64 images, uint8", of(bytes_, 64), 4),
        row("64 images, with your own `collate_fn`", of(floats, 64, collate_fn=stacked), 1.7),
        row(
            "detection: 8 images of varying size",
            of(detection_sample, 8, collate_fn=transposed),
            2.5,
        ),
        row("64 JPEGs, decoded in the worker", of(decoded, 64), 0.9),
        row("528 small tensors", of(partial(small, 528), None), 15, has_images=False),
        row("48 small tensors", of(partial(small, 48), None), 4, has_images=False),
    ]
    if importlib.util.find_spec("torch_geometric"):
        rows.append(row("PyG: 8 heterogeneous graphs", graphs(), "-", has_images=False))
    if get_device().type == "cpu":
        simulate()
    pinned = f"64 images, float32, `pin_memory=True`, onto `{get_device().type}`"
    rows.append(row(pinned, of(floats, 64, pin_memory=True), "-"))
    headers = ["A batch of", "Plain loader", "`prefetch`", "SPDL", "One copy", "Times less", "Goal"]
    print_table(headers, rows)


if __name__ == "__main__":
    main()
