"""Train a small transformer on a text file, on whatever hardware is there.

python examples/train.py [--text FILE] [--device ID] [--steps N]
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor, nn

from placement import PlacementError, device_manager, place, set_device, to_device

CONTEXT, WIDTH, BATCH_SIZE = 32, 64, 16


@place
class Transformer(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary_size, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary_size, bias=False)
        self.head.weight = self.tokens.weight  # tied, and it stays so on every backend
        # A plain attribute, which Module.to would leave behind.
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(self.norm(hidden))


def batches(text: Tensor, steps: int) -> Iterator[dict[str, Tensor]]:
    for _ in range(steps):
        starts = torch.randint(len(text) - CONTEXT, (BATCH_SIZE, 1))
        windows = text[starts + torch.arange(CONTEXT + 1)]
        yield {"inputs": windows[:, :-1], "labels": windows[:, 1:]}


def train(text: bytes, steps: int) -> None:
    device_manager.manual_seed(0)
    vocabulary, encoded = torch.tensor(list(text)).unique(return_inverse=True)
    model = Transformer(len(vocabulary))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    progress = track(batches(encoded, steps), "training", total=steps)
    for step, batch in enumerate(progress, start=1):
        batch = to_device(batch)
        logits = model(batch["inputs"])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        device_manager.mark_step()
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            print(f"step {step:4}  loss {loss.item():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer on a text file.")
    default_text = Path(__file__).with_name("us-constitution.txt")  # in the public domain
    parser.add_argument("--text", type=Path, default=default_text, help="the file to learn from")
    parser.add_argument("--device", help="a device id, such as 1, cpu or auto")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_bytes()
        device = set_device(arguments.device)
    except (OSError, ValueError, PlacementError) as error:
        parser.error(str(error))
    if len(text) <= CONTEXT:
        parser.error(f"{arguments.text} has {len(text)} bytes; it needs more than {CONTEXT}")

    info = device_manager.info()
    print(f"device {device} ({info.name}), vendor {info.vendor.name}, backend {info.backend}")
    train(text, arguments.steps)


if __name__ == "__main__":
    main()
