"""`torch.cuda`'s functions that choose a card or describe it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.cuda import moves
from placement._redirect.devices import index_in
from placement._redirect.target import target
from placement._redirect.tracing import untraced

if TYPE_CHECKING:
    from placement._core.device import Device

__tracebackhide__ = True

_FIELDS = {
    **{name: name for name in ("name", "total_memory", "warp_size", "shared_memory_per_block")},
    "multi_processor_count": "compute_units",
    "is_integrated": "integrated",
}


def card_for(device: Any) -> Device:
    return target.device(index_in(device))


@untraced
def is_available() -> bool:
    return target.is_available()


@untraced
def device_count() -> int:
    return target.count()


@untraced
def current_device() -> int:
    target.device()
    return target.current()


def is_initialized() -> bool:
    return target.is_used


def init() -> None:
    target.device()


def set_device(device: Any) -> None:
    index = index_in(device)
    if index is not None and index >= 0:
        target.start(index)
        target.make_current(index)


class device:
    def __init__(self, device: Any) -> None:
        self.idx, self.prev_idx = index_in(device), -1

    def __enter__(self) -> None:
        if not is_dynamo_compiling() and self.idx is not None and self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        if not is_dynamo_compiling():
            set_device(self.prev_idx)


def device_of(obj: torch.Tensor) -> device:
    return device(moves.get_device(obj))


def synchronize(device: Any = None) -> None:
    if not is_dynamo_compiling():
        card_for(device).synchronize()


def empty_cache() -> None:
    if not is_dynamo_compiling() and target.is_used:
        target.backend.empty_cache()


def refuse_capability(*_: object, **__: object) -> NoReturn:
    target.refuse(
        "A compute capability",
        "Ask for the feature instead, as torch.cuda.is_bf16_supported() does, or skip the check.",
    )


class _Properties(SimpleNamespace):
    """It has only what the device reports."""

    def __getattr__(self, name: str) -> Any:
        if name in ("major", "minor"):
            refuse_capability()
        if name in _FIELDS:
            target.refuse(f"The property {name}", "The device reports none, so use a constant.")
        raise AttributeError(f"The properties of {target.backend.name} have no {name!r}.")


def get_device_properties(device: Any = None) -> _Properties:
    info = card_for(device).info()
    facts = {name: getattr(info, field) for name, field in _FIELDS.items()}
    return _Properties(**{name: fact for name, fact in facts.items() if fact is not None})


@untraced
def get_device_name(device: Any = None) -> str:
    return card_for(device).name


@untraced
def is_bf16_supported(including_emulation: bool = True) -> bool:
    return target.is_available() and target.device().info().supports(torch.bfloat16)
