"""Makes the choice for "auto", and sticks to it."""

from __future__ import annotations

from typing import Any, NamedTuple

from placement._core.device import Backend, Device
from placement._core.render import format_bytes
from placement._errors import DeviceUnavailableError, first_cause

_NEAR_TIE = 0.9


class _Candidate(NamedTuple):
    device: Device
    free: int | None
    integrated: bool = False
    fault: str | None = None


class Auto:
    def __init__(self) -> None:
        self._device: Device | None = None
        self._promised = 0
        self._claim: Any = None
        self.met_an_error = False  # which may mean that the runtime cannot start at all

    def choose(self, backend: Backend, min_free: int, of_the_rank: Device | None) -> Device:
        devices = backend.devices
        if of_the_rank and of_the_rank is not self._device:
            self._device, self._promised = of_the_rank, 0
        if self._device is None:
            with backend.one_look():
                candidates = [
                    self._candidate(d, len(devices) == 1 and min_free > 0) for d in devices
                ]
            self._device = self._first_unclaimed(_near_ties(candidates, min_free))
        elif min_free > self._promised:  # otherwise the job's own tensors would count against it
            _near_ties([self._candidate(self._device, True)], min_free)
        self._promised = max(self._promised, min_free)
        return self._device

    def forget(self) -> None:
        self._device, self._promised = None, 0
        if self._claim:
            self._claim.release()

    def _first_unclaimed(self, devices: list[Device]) -> Device:
        from placement._select.claims import claim

        for device in devices:
            self._claim = claim(device.identity())
            if self._claim:
                return device
        return devices[0]

    def _candidate(self, device: Device, may_start_it: bool) -> _Candidate:
        try:
            if fault := device.missing_kernels():
                return _Candidate(device, None, fault=fault.cause)
            memory = device.memory() if may_start_it else device.glance_at_memory()
            return _Candidate(device, memory[0] if memory else None, bool(device.is_integrated()))
        except Exception as error:  # one sick card must not cost the job the others
            self.met_an_error = True
            return _Candidate(device, None, fault=first_cause(error))


def _near_ties(candidates: list[_Candidate], min_free: int) -> list[Device]:
    """The freest device that will do, followed by those within a tenth of it."""
    fit = [c for c in candidates if not c.fault and (c.free or 0) >= min_free]
    if not fit:
        wish = f"{format_bytes(min_free)} free" if min_free else "a usable device"
        there = "; ".join(f"{c.device.torch_device} {_describe(c)}" for c in candidates)
        raise DeviceUnavailableError(
            f"'auto' needs {wish}, but {there}. Free some memory, ask for less, or pass fallback=."
        )
    fit = [c for c in fit if not c.integrated] or fit
    fit.sort(key=lambda c: -(c.free or 0))
    return [c.device for c in fit if (c.free or 0) >= _NEAR_TIE * (fit[0].free or 0)]


def _describe(candidate: _Candidate) -> str:
    if candidate.fault:
        return f"is unusable ({candidate.fault})"
    if candidate.free is None:
        return "doesn't report its memory"
    return f"has {format_bytes(candidate.free)} free"
