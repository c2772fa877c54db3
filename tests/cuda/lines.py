"""Runs the lines of `lines.txt` on whatever accelerator torch has."""

import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.utils.dlpack
from torch.nn.attention import SDPBackend, sdpa_kernel

TABLE = Path(__file__).with_name("lines.txt")
ROWS = [
    tuple(row.split(maxsplit=1))
    for row in TABLE.read_text().splitlines()
    if row and not row.startswith("#")
]


def strictly(work):
    """In deterministic mode, and backward too."""
    torch.use_deterministic_algorithms(True)
    try:
        if getattr(result := work(), "requires_grad", False):
            result.backward(torch.ones_like(result))
    finally:
        torch.use_deterministic_algorithms(False)


def attend(query, *kernels, **options):
    allowed = [getattr(SDPBackend, f"{kernel}_ATTENTION") for kernel in kernels]
    with sdpa_kernel(allowed) if kernels else nullcontext():
        return torch.nn.functional.scaled_dot_product_attention(query, query, query, **options)


def names_for(device):
    """Made on the CPU, since the stand-in for the driver copies and does not compute."""
    tensors = {
        "x": torch.ones(4),
        "m": torch.ones(4, 4),
        "image": torch.ones(1, 1, 4, 4),
        "heads": torch.ones(1, 4, 2, 8).half().transpose(1, 2),
        "channels_last": torch.ones(1, 4, 2, 2).contiguous(memory_format=torch.channels_last),
        "ids": torch.tensor([0, 1]),
        "mask": torch.tensor([True, False, True, False]),
    }
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "strictly": strictly}
    moved = {name: tensor.to(device) for name, tensor in tensors.items()}
    return names | moved | {"s": torch.tensor(1.0), "d": device, "attend": attend}


def verdict_on(line, device):
    """Only CUDA's debug mode tells "waits" from "passes"."""
    names = names_for(device)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        try:
            exec(line, names)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return "raises", str(error)
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    has_waited = any("called a synchronizing" in str(each.message) for each in said)
    return "waits" if has_waited else "passes", ""
