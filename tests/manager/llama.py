"""Trains a small Llama-style model, and resumes it. Its arguments are FILE STEPS DTYPE."""

import os
import sys

import torch
from torch import nn
from torch.nn import functional

from placement import device_manager, place, to_device
from placement.testing import simulate

WIDTH, HEADS, LENGTH, WORDS = 16, 2, 8, 32


@place
class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.attend, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        angles = torch.outer(torch.arange(LENGTH), 0.1 ** torch.arange(WIDTH // HEADS / 2))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def rotated(self, x):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * self.turns).flatten(-2).type_as(x)

    def forward(self, tokens):
        x = self.tokens(tokens)
        q, k, v = self.attend(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = self.rotated(q), self.rotated(k)
        seen = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return self.head(x + functional.dropout(self.down(functional.silu(gate) * value), 0.3))


def train(checkpoint, steps, dtype):
    device_manager.manual_seed(0)
    model, scaler, done = Llama(), device_manager.grad_scaler(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
    if os.path.exists(checkpoint):
        saved = to_device(torch.load(checkpoint, weights_only=True))
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        device_manager.set_rng_state(saved["random"])
        done = saved["step"]
    for _ in range(done, steps):
        tokens = to_device(torch.randint(WORDS, (4, LENGTH + 1)))
        with device_manager.autocast(dtype):
            logits = model(tokens[:, :-1])
            loss = functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        device_manager.mark_step()
        print(f"{logits.dtype} scale {scaler.get_scale()} loss {loss.item():.9f}")
    state = {name: part.state_dict() for name, part in parts.items()}
    state |= {"random": device_manager.rng_state(), "step": steps}
    torch.save(to_device(state, "cpu"), checkpoint)


if __name__ == "__main__":
    low = getattr(torch, sys.argv[3])
    if device_manager.backend == "sim":
        simulate(amp_dtype=low)
    train(sys.argv[1], int(sys.argv[2]), None if device_manager.backend == "sim" else low)
