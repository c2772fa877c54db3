"""Which vendors there are, in order of preference, and which one a process uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from placement._errors import DeviceUnavailableError, first_cause
from placement.vendors.apple import AppleVendor
from placement.vendors.base import Fault, Vendor, private_use_name
from placement.vendors.causes import Status, examine
from placement.vendors.cpu import CpuVendor
from placement.vendors.cuda import CudaVendor
from placement.vendors.generic import AscendVendor, CambriconVendor, GaudiVendor, GenericVendor
from placement.vendors.intel import IntelVendor
from placement.vendors.metax import MetaxVendor
from placement.vendors.musa import MusaVendor
from placement.vendors.neuron import NeuronVendor
from placement.vendors.rocm import RocmVendor
from placement.vendors.simulated import SimulatedVendor
from placement.vendors.tpu import TpuVendor
from placement.vendors.xla import XlaVendor

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def check_vendor(vendor: object) -> Vendor:
    if not isinstance(vendor, Vendor):
        raise TypeError(f"Expected an instance of a Vendor subclass, and got {vendor!r}.")
    for attribute in ("name", "device_type"):
        if not isinstance(getattr(vendor, attribute, None), str):
            raise TypeError(f"{type(vendor).__name__} must set `{attribute}` to a string.")
    return vendor


class _BrokenPlugin(Vendor):
    def __init__(self, entry: EntryPoint, error: BaseException) -> None:
        self.name = self.device_type = entry.name
        self._cause = f"the plug-in {entry.value} did not load: {first_cause(error)}"

    def probe(self) -> int:
        raise Fault(self._cause, "Update or uninstall the package that provides it.")


def plugin_entries() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group="placement.vendors"), key=lambda entry: entry.name)


def load_plugin(entry: EntryPoint) -> Vendor:
    try:
        loaded = entry.load()
        return check_vendor(loaded() if isinstance(loaded, type) else loaded)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return _BrokenPlugin(entry, error)


def built_in_vendors() -> list[Vendor]:
    outside = [
        *(SimulatedVendor(), MusaVendor(), NeuronVendor(), TpuVendor()),
        *(AscendVendor(), CambriconVendor(), GaudiVendor()),
    ]
    if private_use_name() not in ("privateuseone", *(vendor.name for vendor in outside)):
        outside.append(GenericVendor(private_use_name()))
    in_torch = [MetaxVendor(), RocmVendor(), CudaVendor(), IntelVendor(), AppleVendor()]
    return [*outside, *in_torch, XlaVendor()]


class Registry:
    """Vendors with their statuses. Each is probed when first needed, and only once."""

    def __init__(self, vendors: Sequence[Vendor] | None) -> None:
        if vendors is None:
            vendors = [*map(load_plugin, plugin_entries()), *built_in_vendors()]
        self.vendors = [vendor for vendor in vendors if not isinstance(vendor, CpuVendor)]
        self._statuses: dict[int, Status] = {}

    def examine(
        self, wanted: Callable[[Vendor], bool], *, required: bool = False
    ) -> Iterator[Status]:
        for vendor in filter(wanted, self.vendors):
            yield self._status(vendor, required=required)

    def _status(self, vendor: Vendor, *, required: bool = False) -> Status:
        if id(vendor) not in self._statuses:
            self._statuses[id(vendor)] = examine(vendor, required=required)
        return self._statuses[id(vendor)]

    def first_usable(self) -> Status | None:
        statuses = self.examine(lambda vendor: vendor._is_automatic)
        return next((status for status in statuses if status.devices), None)

    def without_counting(self, required: str) -> Vendor | None:
        """The backend, where that can be told without starting a runtime that must start later."""
        for vendor in self.vendors:
            is_candidate = vendor.name == required if required else vendor._is_automatic
            if not is_candidate:
                continue
            if id(vendor) not in self._statuses:
                with suppress(Exception, SystemExit):  # the probe will say what is wrong
                    if (variant := vendor._variant())._is_surely_there():
                        return variant
            if required or self._status(vendor).devices:
                break
        return None

    def require(self, name: str, asked_by: str) -> Status:
        reasons = []
        for status in self.examine(lambda vendor: vendor.name.lower() == name, required=True):
            if status.devices:
                return status
            reasons.append(status.describe())
        names = ", ".join([*(vendor.name for vendor in self.vendors), "cpu"])
        raise DeviceUnavailableError(
            f"{asked_by} requires the backend {name!r}, but "
            f"{' '.join(reasons) or f'there is none of that name (there are {names}).'} "
            f"Mend that, or remove {asked_by} to use whatever is there."
        )

    def usable_so_far(self) -> list[Vendor]:
        return [status.vendor for status in self._statuses.values() if status.devices]

    def wasted_hardware(self) -> list[Status]:
        return [status for status in self._statuses.values() if status.wastes_hardware]
