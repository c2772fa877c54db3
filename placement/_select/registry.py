"""What is on the machine: each stack is probed when it is first needed, and only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import torch

from placement._core.device import Backend, Device
from placement._core.torch_facts import torch_knows
from placement._dlpack import DLDeviceType
from placement._errors import DeviceUnavailableError
from placement._select.causes import Status, examine, form_of, start
from placement._select.ids import FORMS, Request
from placement._select.required import is_candidate, required_backend
from placement.vendors.base import Plugin, Vendor, load_plugin, plugin_entries
from placement.vendors.built_in import Stack, built_in_stacks
from placement.vendors.cpu import Cpu


class Registry:
    def __init__(
        self,
        required: str | None,
        vendors: Sequence[Vendor] | None,
        locate: Callable[[torch.device], Device | None],
        used_before: frozenset[tuple[str, int]],
    ) -> None:
        self._used_before = used_before  # the `lazy_devices` of the registries that this replaces
        self._required, self._vendors = required_backend(required), vendors
        self._asked_by = "backend=" if required else "PLACEMENT_BACKEND"
        self._statuses: dict[int, Status] = {}
        (self.cpu,) = examine([Cpu()]).backend.devices
        self.cpu.locate = locate
        self.meta = Device.of_no_vendor(torch.device("meta"))
        self._backend = self.cpu.backend if self._required == "cpu" else None

    @cached_property
    def _stacks(self) -> list[Stack]:
        if self._vendors is not None:
            return [[Plugin(vendor)] for vendor in self._vendors]
        plugins: list[Stack] = [[load_plugin(entry)] for entry in plugin_entries()]
        return plugins + built_in_stacks()

    @cached_property
    def _candidate_stacks(self) -> list[Stack]:
        return [s for s in self._stacks if is_candidate(s[0], self._required)]

    def _status(self, stack: Stack) -> Status:
        if id(stack) not in self._statuses:
            required = bool(self._required) and stack in self._candidate_stacks
            status = self._statuses[id(stack)] = examine(stack, required=required)
            for device in status.backend.devices:
                device.is_in_use |= (status.backend.name, device.index) in self._used_before
        return self._statuses[id(stack)]

    def _candidates(self) -> Iterator[Status]:
        return map(self._status, self._candidate_stacks)

    @property
    def backend(self) -> Backend:
        """The one that indices refer to. Raises if a required one is missing."""
        if self._backend is None:
            usable = next((s.backend for s in self._candidates() if s.backend.devices), None)
            if self._required and not usable:
                raise self._missing()
            self._backend = usable or self.cpu.backend
        return self._backend

    @property
    def has_backend(self) -> bool:
        return self._backend is not None

    @property
    def accelerators(self) -> list[Device]:
        return [] if self.backend is self.cpu.backend else self.backend.devices

    def _missing(self) -> DeviceUnavailableError:
        reasons = " ".join(status.describe() for status in self._candidates())
        names = ", ".join([*(stack[0].name for stack in self._stacks), "cpu"])
        return DeviceUnavailableError(
            f"{self._asked_by} requires the backend {self._required!r}, but "
            f"{reasons or f'there is none of that name (there are {names}).'} "
            f"Mend that, or remove {self._asked_by} to use whatever is there."
        )

    def backend_without_counting(self) -> Backend:
        """Starts no runtime that `init_process_group` must be the one to start (XLA, Neuron)."""
        for stack in () if self._backend else self._candidate_stacks:
            if id(stack) not in self._statuses:
                with suppress(Exception, SystemExit):  # the probe will say what is wrong
                    form = form_of(stack)
                    if form.counting_starts_it and form.is_installed() and form.clues.chips():
                        return form
            if self._status(stack).backend.devices:
                break
        return self.backend

    def start(self, backend: Backend) -> bool:
        """Whether it has the devices that its probe promised. If not, choose again."""
        promised = len(backend.devices)
        for key, status in self._statuses.items():
            if status.backend is backend and not backend.has_started:
                self._statuses[key] = start(status)
        if self._backend is backend and not backend.devices:
            self._backend = None
        return len(backend.devices) == promised

    def backends_in_use(self) -> list[Backend]:
        """The backend, and any other that a named device has reached."""
        if names := {name for name, _ in self._used_before}:
            for stack in self._stacks:
                if stack[0].name in names:
                    self._status(stack)
        return list(dict.fromkeys([self.backend, *self.usable()]))

    def lazy_devices(self) -> set[tuple[str, int]]:
        """The backend's name and the index of each device in use that has steps to end."""
        lazy = (backend for backend in self.usable() if backend.has_steps)
        return {(b.name, device.index) for b in lazy for device in b.devices if device.is_in_use}

    def usable(self) -> list[Backend]:
        return [status.backend for status in self._statuses.values() if status.backend.devices]

    def why_on_cpu(self) -> str:
        """Empty unless there is an accelerator that we would have chosen, and torch cannot use."""
        statuses = () if self._required else self._candidates()
        causes = " ".join(status.describe() for status in statuses if status.wastes_hardware)
        return causes and f"Running on the CPU, because {causes} (See `placement doctor`.)"

    def named(self, request: Request, written: object) -> list[Device] | Device:
        """The devices of the backend that answers to a name, or one of no vendor's that works."""
        name = request.name

        def answers(backend: Backend) -> bool:
            if isinstance(name, DLDeviceType):
                return name in backend.dlpack_codes()
            return name in (backend.name.lower(), backend.device_type)

        if self.accelerators and answers(self.backend):
            return self.accelerators
        unusable = []
        for status in (self._status(stack) for stack in self._stacks if any(map(answers, stack))):
            if answers(status.backend):
                if status.backend.devices:
                    return status.backend.devices
                unusable.append(status)
        if unusable:
            # "cuda" is also ROCm's and MetaX's device type; speak of them only if they matter.
            telling = [s for s in unusable if s.state != "absent" or s.backend.name == name]
            reason = " ".join(status.describe() for status in telling or unusable[-1:])
        elif isinstance(name, DLDeviceType):
            reason = f"torch has no backend for {name.name} here."
        elif device := self._working_device(name, request, written):
            return Device.of_no_vendor(device)
        else:
            reason = "torch cannot make a tensor there."
        raise DeviceUnavailableError(
            f"Device {written!r} was asked for, but {reason} {self._summary()} Use an index such "
            "as 0 to run on whatever is there, or pass fallback= to get_device."
        )

    def _summary(self) -> str:
        names = [str(device.torch_device) for device in self.accelerators]
        if not names:
            return "This process has no accelerator, only the CPU."
        span = f"s: {names[0]} to {names[-1]}" if len(names) > 1 else f": {names[0]}"
        return f"This process has {len(names)} {self.backend.name} device{span}."

    def _working_device(self, name: str, request: Request, written: object) -> torch.device | None:
        if not torch_knows(name):
            if any(name == stack[0].name for stack in built_in_stacks()):
                return None  # left out by vendors=
            from difflib import get_close_matches

            names = ["cpu", "gpu", "auto", "meta", *(stack[0].name for stack in self._stacks)]
            guess = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, names, 1))
            raise ValueError(
                f"{written!r} is not a device id: the names are {', '.join(names)}.{guess} {FORMS}"
            )
        if (request.number or 0) > 127:  # torch's index has eight bits
            return None
        try:
            return torch.empty(0, device=str(request.spelled())).device
        except Exception:  # each missing backend fails in its own way
            return None
