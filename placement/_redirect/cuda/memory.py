"""`torch.cuda`'s counts of memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from placement._redirect.cuda.cards import card_for
from placement._redirect.target import target

if TYPE_CHECKING:
    from placement._core.device import Device

__tracebackhide__ = True


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return card_for(device).memory() or _refuse_memory()


def _allocated(card: Device) -> tuple[int, int]:
    return target.hardware.allocated(card) or _refuse_memory()


def _refuse_memory() -> NoReturn:
    target.refuse("This count of memory", "The device reports none, so skip the call.")


def memory_allocated(device: Any = None) -> int:
    card = card_for(device)
    used = _allocated(card)[0]
    target.peaks[card] = max(used, target.peaks.get(card, 0))
    return used


def memory_reserved(device: Any = None) -> int:
    return _allocated(card_for(device))[1]


def max_memory_allocated(device: Any = None) -> int:
    card = card_for(device)
    peak = card.peak_memory()
    return max(memory_allocated(device), target.peaks[card]) if peak is None else peak


def max_memory_reserved(device: Any = None) -> int:
    peak = target.backend.call("max_memory_reserved", card_for(device).index)
    return int(peak or max(memory_reserved(device), max_memory_allocated(device)))


def reset_peak_memory_stats(device: Any = None) -> None:
    card = card_for(device)
    target.peaks.pop(card, None)
    if card.peak_memory():
        card.reset_peak_memory()


def memory_stats(device: Any = None) -> dict[str, int]:
    return dict(target.backend.call("memory_stats", card_for(device).index) or {}) or {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {value}" for name, value in memory_stats(device).items())
