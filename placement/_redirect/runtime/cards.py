"""`torch.cuda`'s functions that choose a card or describe it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.runtime import moves
from placement._redirect.runtime.devices import index_in
from placement._redirect.runtime.target import target
from placement._redirect.runtime.tracing import untraced

if TYPE_CHECKING:
    from placement._core.device import Device

__tracebackhide__ = True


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


@dataclass(frozen=True)
class _Properties:
    name: str
    total_memory: int | None
    multi_processor_count: int | None
    warp_size: int | None
    is_integrated: bool | None

    major = minor = property(refuse_capability)


def get_device_properties(device: Any = None) -> _Properties:
    info = card_for(device).info()
    facts = info.total_memory, info.compute_units, info.warp_size, info.integrated
    return _Properties(info.name, *facts)


@untraced
def get_device_name(device: Any = None) -> str:
    return card_for(device).name


@untraced
def is_bf16_supported(including_emulation: bool = True) -> bool:
    return target.is_available() and target.device().info().supports(torch.bfloat16)
