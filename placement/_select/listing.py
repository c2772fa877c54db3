"""Lists a manager's devices for people to read. Starts no context on any NVIDIA card."""

from __future__ import annotations

from typing import NamedTuple

import torch

from placement._errors import PlacementError, first_cause
from placement._info import GPUVendor
from placement._render import Bar, Table, format_bytes
from placement._select.resolver import Choice, Resolver


class Listed(NamedTuple):
    device_id: int
    choice: Choice
    memory: tuple[int, int] | None
    is_default: bool


def list_devices(resolver: Resolver) -> list[Listed]:
    """The accelerators, then the CPU."""
    backend, default = resolver.backend, default_device(resolver)
    choices = {index: Choice(backend.vendor, index) for index in range(backend.devices)}
    choices[-1] = Choice(resolver.cpu.vendor, 0)
    return [
        Listed(device_id, choice, _memory(choice), choice.device == default)
        for device_id, choice in choices.items()
    ]


def default_device(resolver: Resolver) -> torch.device | None:
    """None where a launcher's variables make no sense, which should not cost us the table."""
    if not resolver.backend.devices and not resolver.default:
        return torch.device("cpu")
    try:
        return resolver.resolve(None).device
    except PlacementError:
        return None


def _memory(choice: Choice) -> tuple[int, int] | None:
    try:
        return choice.vendor._glance_at_memory(choice.number)
    except Exception:  # a sick card should still get its row
        return None


def device_table(resolver: Resolver) -> Table:
    rows: list[list[str | Bar]] = []
    for device_id, (vendor, index, _), memory, is_default in list_devices(resolver):
        try:
            maker, name = vendor._maker(index), vendor._device_name(index)
        except Exception as error:
            maker, name = GPUVendor.Unknown, f"unreadable ({first_cause(error)})"
        free: str | Bar = "unknown"
        if memory and memory[1]:
            text = f"{format_bytes(memory[0])} free of {format_bytes(memory[1])}"
            free = Bar(text, 1 - memory[0] / memory[1])
        rows.append(
            [
                str(device_id),
                str(vendor._device(index)),
                "-" if maker is GPUVendor.Unknown else maker.name,
                name,
                free,
                "default" if is_default else "",
            ]
        )
    note = "" if resolver.backend.devices else resolver.why_on_cpu()
    return Table(("id", "device", "vendor", "name", "memory", ""), rows, note)
