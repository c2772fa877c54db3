"""Holds what one manager has detected and chosen, and answers device ids from it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from placement._dlpack import DLDeviceType
from placement._errors import DeviceUnavailableError, PlacementError, warn_once
from placement._select import freest, launchers
from placement._select.auto import Auto
from placement._select.ids import CPU, FORMS, DeviceId, Request, parse
from placement._select.required import required_backend
from placement.vendors.base import Vendor
from placement.vendors.causes import Status
from placement.vendors.cpu import CpuVendor
from placement.vendors.registry import Registry, built_in_vendors
from placement.vendors.unmanaged import UnmanagedVendor


class Choice(NamedTuple):
    vendor: Vendor
    number: int
    lasting: bool = True  # False where the answer follows torch's current device

    @property
    def device(self) -> torch.device:
        return self.vendor._device(self.number)


class Resolver:
    """Not thread-safe: its manager holds a lock around it."""

    def __init__(self, backend: str | None, vendors: Sequence[Vendor] | None) -> None:
        self._required = required_backend(backend)
        self._asked_by = "backend=" if backend else "PLACEMENT_BACKEND"
        self._vendors = vendors
        self.cpu = Status(CpuVendor(), "usable")
        self.default: Choice | None = None  # as given to set_device
        self.auto = Auto()
        self._seed: int | None = None
        self._seeded: set[Vendor] = set()
        self._unmanaged_vendors: dict[torch.device, Vendor] = {}

    @cached_property
    def registry(self) -> Registry:
        return Registry(self._vendors)

    @cached_property
    def backend(self) -> Status:
        """The backend that indices refer to."""
        if self._required == "cpu":
            return self.cpu
        if self._required:
            return self.registry.require(self._required, self._asked_by)
        return self.registry.first_usable() or self.cpu

    def default_vendor(self) -> Vendor:
        """Starts no runtime that `init_process_group` must be the one to start (XLA, Neuron)."""
        if self.default:
            return self.default.vendor
        can_wait = "backend" not in vars(self) and self._required != "cpu"
        known = self.registry.without_counting(self._required) if can_wait else None
        return known or self.backend.vendor

    def forget_rank(self) -> None:
        """For a forked child, which a notebook's launcher gives a rank of its own."""
        vars(self).pop("_rank", None)

    @cached_property
    def _rank(self) -> launchers.Rank | None:
        return launchers.local_rank(os.environ)

    def resolve(
        self, device_id: DeviceId, min_free: int = 0, *, on_purpose: bool = False
    ) -> Choice:
        request = parse(device_id)
        # An error names the request, and a tensor's or array's values are no part of that.
        is_literal = isinstance(device_id, (str, int, tuple, torch.device))
        written = device_id if is_literal else request.spelled()
        if request == CPU:
            return Choice(self.cpu.vendor, 0)
        if request.name == "meta":
            return self._unmanaged(torch.device("meta"))
        if request == Request("gpu") and self.default:
            return self.default
        backend = self.backend  # raises if a required backend is missing, whatever was asked
        if request.name not in ("gpu", "auto"):
            return self._named(request, written)
        if not backend.devices:
            return self._fall_to_cpu(request.number)
        if request.name == "auto":
            own = self._default_of(backend).number if self._rank else None
            index = self.auto.choose(backend.vendor, backend.devices, min_free, own)
            return Choice(backend.vendor, index)
        choice = self._numbered(backend, request.number, written)
        if request.number == 0 and not on_purpose:
            self._warn_if_piling_up()
        return choice

    def resolve_with(self, device_id: DeviceId, fallback: DeviceId, min_free: object) -> Choice:
        if min_free is not None and parse(device_id).name != "auto":
            raise ValueError(
                f"min_free_memory= chooses among devices, so it cannot go with {device_id!r}. "
                "Use get_device('auto', min_free_memory=...)."
            )
        if fallback is not None:
            parse(fallback)  # a mistake in it should show before the day that it is needed
        try:
            return self.resolve(device_id, 0 if min_free is None else freest.parse_size(min_free))
        except DeviceUnavailableError:
            if fallback is None or "backend" not in vars(self):  # a required backend is missing
                raise
            return self.resolve(fallback)

    def set_default(self, device_id: DeviceId) -> Choice:
        vendor, index, _ = self.resolve(device_id, on_purpose=True)
        vendor._set_current(index)
        self.default = Choice(vendor, index)
        return self.default

    def vendors_in_use(self) -> list[Vendor]:
        """The backend, and any other that a named device has reached."""
        reached = self.registry.usable_so_far() if "registry" in vars(self) else []
        return list(dict.fromkeys([self.backend.vendor, *reached]))

    def seed_devices(self, seed: int) -> None:
        self._seed, self._seeded = seed, set()
        for vendor in self.vendors_in_use():
            self._seed_once(vendor)

    def _seed_once(self, vendor: Vendor) -> None:
        if self._seed is not None and vendor not in self._seeded:
            self._seeded.add(vendor)
            vendor._manual_seed(self._seed)

    def summary(self) -> str:
        vendor, count = self.backend.vendor, self.backend.devices
        if not count:
            return "This process has no accelerator, only the CPU."
        span = f"{vendor._device(0)}" + (f" to {vendor._device(count - 1)}" if count > 1 else "")
        return f"This process has {count} {vendor.name} device{'s' * (count > 1)}: {span}."

    def why_on_cpu(self) -> str:
        """Empty unless there is an accelerator that torch cannot use."""
        # The registry is never built where the user asked for the CPU backend.
        wasted = self.registry.wasted_hardware() if "registry" in vars(self) else []
        causes = " ".join(status.describe() for status in wasted)
        return causes and f"Running on the CPU, because {causes} (See `placement doctor`.)"

    def _unmanaged(self, device: torch.device) -> Choice:
        vendor = self._unmanaged_vendors.setdefault(device, UnmanagedVendor(device))
        return Choice(vendor, device.index or 0)

    def _fall_to_cpu(self, index: int | None) -> Choice:
        if why := self.why_on_cpu():
            warn_once("fall", why)
        if index:
            warn_once(
                "index",
                f"Device {index} was asked for, but there is no accelerator, so this and every "
                "other index mean the CPU. Set PLACEMENT_BACKEND to require an accelerator.",
            )
        return Choice(self.cpu.vendor, 0)

    def _numbered(self, status: Status, index: int | None, written: object) -> Choice:
        if index is None:
            return self._default_of(status)
        if index >= status.devices:
            count = status.devices
            raise DeviceUnavailableError(
                f"Device {written!r} was asked for, but {status.vendor.name} has {count} "
                f"device{'s' * (count > 1)} here. Use an index from 0 to {count - 1}, or pass "
                "fallback= to get_device."
            )
        return Choice(status.vendor, index)

    def _default_of(self, status: Status) -> Choice:
        vendor = status.vendor
        if self.default and self.default.vendor is vendor:
            return self.default
        index = vendor._current_index() if status.devices > 1 else 0
        return Choice(vendor, index or self._rank_index(status), lasting=status.devices == 1)

    def _rank_index(self, status: Status) -> int:
        if self._rank is None:
            return 0
        binds = status.vendor._binds_one_device
        if binds and torch.distributed.is_available() and torch.distributed.is_initialized():
            return 0  # that bound this process to its device, whatever the count still says
        return launchers.index_for(self._rank, status.devices, stack_binds_devices=binds)

    def _warn_if_piling_up(self) -> None:
        with suppress(PlacementError):  # a bad rank matters only to the default device
            own = self._rank and (self.default or self._default_of(self.backend))
            if own and own.number:
                warn_once(
                    "piling up",
                    f"Device 0 was asked for on a rank whose own device is {own.device}, which "
                    "piles every rank on one card. Leave the id out: to_device(batch), @place.",
                )

    def _named(self, request: Request, written: object) -> Choice:
        name = request.name

        def answers(vendor: Vendor) -> bool:
            if isinstance(name, DLDeviceType):
                return name in vendor._dlpack_codes()
            return name in (vendor.name.lower(), vendor.device_type)

        if self.backend.devices and answers(self.backend.vendor):
            return self._numbered(self.backend, request.number, written)
        unusable = []
        for status in self.registry.examine(lambda v: answers(v) or v._other_device_type == name):
            if answers(status.vendor):
                if status.devices:
                    self._seed_once(status.vendor)  # it may be named only after manual_seed
                    return self._numbered(status, request.number, written)
                unusable.append(status)
        if unusable:
            # "cuda" is also ROCm's and MetaX's device type; speak of them only if they matter.
            telling = [s for s in unusable if s.state != "absent" or s.vendor.name == name]
            reason = " ".join(status.describe() for status in telling or unusable[-1:])
        elif isinstance(name, DLDeviceType):
            reason = f"torch has no backend for {name.name} here."
        elif device := self._working_device(name, request.number, written):
            return self._unmanaged(device)
        else:
            reason = "torch cannot make a tensor there."
        raise DeviceUnavailableError(
            f"Device {written!r} was asked for, but {reason} {self.summary()} Use an index such "
            "as 0 to run on whatever is there, or pass fallback= to get_device."
        )

    def _working_device(self, name: str, index: int | None, written: object) -> torch.device | None:
        """A device of a type that torch knows and no vendor does, if it works."""
        try:
            torch.device(name)
        except RuntimeError:
            if any(name == vendor.name for vendor in built_in_vendors()):
                return None  # left out by vendors=
            from difflib import get_close_matches

            names = ["cpu", "gpu", "auto", "meta", *(v.name for v in self.registry.vendors)]
            guess = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, names, 1))
            raise ValueError(
                f"{written!r} is not a device id: the names are {', '.join(names)}.{guess} {FORMS}"
            ) from None
        if index is not None and index > 127:  # torch's index has eight bits
            return None
        try:
            return torch.empty(0, device=name if index is None else f"{name}:{index}").device
        except Exception:  # each missing backend fails in its own way
            return None
