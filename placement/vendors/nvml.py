"""NVIDIA's management library, which answers without starting CUDA or a context on any card."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple


class Card(NamedTuple):
    """A GPU, or one MIG slice of it."""

    uuid: str
    name: str
    bus: str
    capability: tuple[int, int] | None
    memory: tuple[int, int] | None
    slices: tuple[Card, ...] = ()


# A card that has fallen off the bus, or that this job may not open.
_UNREADABLE = Card("", "", "", None, None)


@contextmanager
def _session() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        with suppress(Exception):
            pynvml.nvmlShutdown()


def _ask(nvml: Any, question: str, *arguments: Any) -> Any:
    """None where this driver, card or binding doesn't support the question."""
    try:
        answer = getattr(nvml, question)(*arguments)
    except (nvml.NVMLError, AttributeError):
        return None
    return answer.decode() if isinstance(answer, bytes) else answer


def start_error() -> str | None:
    """What NVML says when it cannot start."""
    try:
        with _session():
            return None
    except Exception as error:
        return str(error)


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    with suppress(Exception), _session() as nvml:
        # The second form asks libcuda, so it sees a forward-compatibility package.
        version = _ask(nvml, "nvmlSystemGetCudaDriverVersion_v2")
        version = version or nvml.nvmlSystemGetCudaDriverVersion()
        return version // 1000, version % 1000 // 10
    return None


def cards() -> list[Card]:
    """Every card in the order of the PCI bus, or none where NVML is silent."""
    with suppress(Exception), _session() as nvml:
        numbers = range(nvml.nvmlDeviceGetCount())
        handles = [_ask(nvml, "nvmlDeviceGetHandleByIndex", number) for number in numbers]
        found = [_UNREADABLE if h is None else _read_card(nvml, h) for h in handles]
        return sorted(found, key=lambda card: card.bus)
    return []


def _read_card(nvml: Any, handle: Any, parent: Card | None = None) -> Card:
    memory = _ask(nvml, "nvmlDeviceGetMemoryInfo", handle)
    capability = _ask(nvml, "nvmlDeviceGetCudaComputeCapability", handle)
    card = Card(
        uuid=_ask(nvml, "nvmlDeviceGetUUID", handle) or "",
        name=_ask(nvml, "nvmlDeviceGetName", handle) or "",
        bus=str(getattr(_ask(nvml, "nvmlDeviceGetPciInfo", handle), "busId", "")),
        capability=parent.capability if parent else capability,
        memory=(int(memory.free), int(memory.total)) if memory and memory.total else None,
    )
    mig_mode = None if parent else _ask(nvml, "nvmlDeviceGetMigMode", handle)
    if not mig_mode or not mig_mode[0]:
        return card
    places = range(_ask(nvml, "nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
    found = (_ask(nvml, "nvmlDeviceGetMigDeviceHandleByIndex", handle, place) for place in places)
    return card._replace(slices=tuple(_read_card(nvml, h, card) for h in found if h is not None))


def in_torch_order(
    all_cards: Sequence[Card], environ: Mapping[str, str] = os.environ
) -> list[Card] | None:
    """The cards as CUDA numbers them, or None where only CUDA itself can tell."""
    # By default CUDA puts the fastest card first, by a measure that it doesn't publish.
    ordinals_known = _UNREADABLE not in all_cards and (
        environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.name for c in all_cards}) < 2
    )
    value = environ.get("CUDA_VISIBLE_DEVICES")
    entries = map(str, range(len(all_cards))) if value is None else value.split(",")
    named = [part for card in all_cards for part in (card, *card.slices)]
    visible = []
    for entry in map(str.strip, entries):
        if entry.isdecimal():
            if not ordinals_known:
                return None
            matches = all_cards[int(entry) : int(entry) + 1]
        else:
            matches = [card for card in named if entry and card.uuid.startswith(entry)]
        if len(matches) != 1:
            break  # CUDA stops at the first entry that names no device
        visible.append(matches[0])
    # With any card in MIG mode, a process sees one slice and nothing else.
    for card in visible:
        if card.slices or card.uuid.startswith("MIG-"):
            return [card.slices[0] if card.slices else card]
    return visible
