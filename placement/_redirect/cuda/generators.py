"""Seeds and random states."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch

from placement._errors import warn_once
from placement._redirect.cuda.cards import card_for
from placement._redirect.devices import (
    DeviceClass,
    index_in,
    is_the_targets,
    real,
    real_type,
)
from placement._redirect.target import target

__tracebackhide__ = True


def make_generator(kind: Any, device: Any = "cpu") -> Any:
    chosen = real(device)
    try:
        return kind(chosen)
    except RuntimeError:
        if isinstance(chosen, DeviceClass) and is_the_targets(chosen):
            target.refuse("A generator of the device's", "Draw on the CPU, and move the result.")
        raise


def seed_everything(function: Any, seed: int) -> Any:
    """`torch.manual_seed`, which can miss a device."""
    generator = function(seed)
    if target.is_found:
        manual_seed_all(seed)
    target.has_missed_a_seed = not target.is_found
    return generator


def fork_rng(
    function: Any,
    devices: Any = None,
    enabled: bool = True,
    *,
    device_type: Any = "cuda",
    **options: Any,
) -> Any:
    if device_type in ("cuda", None):
        device_type = real_type("cuda")
        indices = range(target.count()) if devices is None else map(index_in, devices)
        devices = [target.device(each).index for each in indices if target.hardware.has_ids]
    return function(devices, enabled, device_type=device_type, **options)


def manual_seed_all(seed: int) -> None:
    if target.is_available():
        target.hardware.seed_all(int(seed))


def manual_seed(seed: int) -> None:
    if target.count() > 1 and hasattr(target.backend.module, "manual_seed"):
        target.start()
        target.backend.call("manual_seed", int(seed))
    else:
        manual_seed_all(seed)


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    seed = target.backend.call("initial_seed")
    return torch.initial_seed() if seed is None else int(seed)


def get_rng_state(device: Any = None) -> torch.Tensor:
    card = card_for(device)
    target.backend.mark_step()  # only then is a lazy device's seed the whole of its state
    state = target.hardware.rng_state(card)
    if state is None:
        target.refuse("The state of the device's generator", "Seed it instead.")
    if isinstance(state, int):
        return torch.tensor(list(state.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")
    return state  # type: ignore[no-any-return]


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    card, state = card_for(device), new_state.cpu()
    if state.shape != get_rng_state(device).shape:
        warn_once(
            "rng state",
            f"This random state is not from {target.backend.name}, so it only seeds the device. "
            "What is drawn there, such as dropout, will differ from that run.",
        )
        manual_seed(zlib.crc32(bytes(state.tolist())))
    else:
        target.hardware.set_rng_state(card, state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(target.count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
