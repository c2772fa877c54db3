"""The CPU time for a batch of float32 images inside a framework, with `prefetch` and without."""

from __future__ import annotations

import logging
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from loaders import BATCHES, EPOCHS, Made, cpu_seconds, image, milliseconds_a_batch, read_each_page
from timing import print_table, two_digits
from torch.utils.data import DataLoader

from placement import prefetch


def images() -> DataLoader:
    dataset = Made(partial(image, torch.float32), 64 * BATCHES)
    return DataLoader(dataset, 64, num_workers=1, persistent_workers=True)


class Timed(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.epoch_ends = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch: Any) -> torch.Tensor:
        read_each_page(batch)
        return self.weight.square()

    def on_train_epoch_end(self) -> None:
        self.epoch_ends.append(cpu_seconds())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def in_lightning(loader: DataLoader) -> float:
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(devices=1, max_epochs=EPOCHS + 1, **dict.fromkeys(quiet, False))
    trainer.fit(module := Timed(), loader)
    return torch.tensor(module.epoch_ends).diff().median().item() / BATCHES * 1e3


def in_a_loop(loader: DataLoader) -> float:
    times = [milliseconds_a_batch(loader, has_images=True) for _ in range(EPOCHS + 1)]
    return statistics.median(times[1:])  # the first starts the worker


def row(line: str, without: Callable[[], float], with_prefetch: Callable[[], float]) -> list[str]:
    plain, ours = without(), with_prefetch()
    return [f"`{line}`", *map(two_digits, (plain, ours, plain / ours))]


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    prepare = Accelerator().prepare
    rows = [
        row(
            "trainer.fit(module, prefetch(loader))",
            lambda: in_lightning(images()),
            lambda: in_lightning(prefetch(images())),
        ),
        row(
            "accelerator.prepare(prefetch(loader))",
            lambda: in_a_loop(prepare(images())),
            lambda: in_a_loop(prepare(prefetch(images()))),
        ),
        row(
            "prefetch(accelerator.prepare(loader))",
            lambda: in_a_loop(prepare(images())),
            lambda: in_a_loop(prefetch(prepare(images()))),
        ),
    ]
    print_table(["64 images, float32, in", "Without", "With `prefetch`", "Times less"], rows)


if __name__ == "__main__":
    main()
