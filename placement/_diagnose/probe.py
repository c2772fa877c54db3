"""The doctor's child process: it does all that may crash or hang, and reports in a JSON file."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement._errors import first_cause
from placement._select.required import required_backend

if TYPE_CHECKING:
    from placement.vendors import Vendor


def main(task: str, report: str) -> None:
    """`task` is "survey", or one of the tasks that the survey lists."""
    try:
        import torch  # noqa: F401
    except BaseException as error:
        result: dict[str, Any] = {"import_error": first_cause(error)}
    else:
        result = _survey() if task == "survey" else _examine(_vendor_for(task))
    Path(report).write_text(json.dumps(result))
    os._exit(0)  # a vendor's runtime may hang or crash as it shuts down


def _is_required(name: str) -> bool:
    return required_backend() == name.lower()


def _survey() -> dict[str, Any]:
    """Examine what is not installed, which is safe, and leave a task for each of the rest."""
    from placement.vendors.cpu import CpuVendor
    from placement.vendors.cuda_like import describe_torch
    from placement.vendors.registry import built_in_vendors, plugin_entries

    plugins = [{"name": e.name, "task": f"plug-in {e.name}"} for e in plugin_entries()]
    vendors = built_in_vendors()
    built_in = [
        {"name": vendor.name, "task": vendor.name}
        if vendor._is_installed() or _is_required(vendor.name)
        else _examine(vendor)
        for vendor in vendors
    ]
    return {
        "torch": describe_torch(),
        "variables": sorted({variable for vendor in vendors for variable in vendor._visibility}),
        "backends": [*plugins, *built_in, _examine(CpuVendor())],
    }


def _vendor_for(task: str) -> Vendor:
    from placement.vendors.registry import built_in_vendors, load_plugin, plugin_entries

    for entry in plugin_entries():
        if task == f"plug-in {entry.name}":
            return load_plugin(entry)
    return next(vendor for vendor in built_in_vendors() if vendor.name == task)


def _examine(vendor: Vendor) -> dict[str, Any]:
    from placement.vendors.causes import examine, malformed_visibility

    status = examine(vendor, required=_is_required(vendor.name))
    vendor = status.vendor
    devices, faults = [], []
    for index in range(status.devices):
        line, fault = _try_device(vendor, index)
        devices.append(line)
        faults += [fault] if fault else []
    if status.devices and (malformed := malformed_visibility(vendor)):
        faults.append((malformed.cause, malformed.remedy))
    return {
        "name": vendor.name,
        "state": status.state,
        "cause": status.cause,
        "remedy": status.remedy,
        "installed": vendor._is_installed(),
        "automatic": vendor._is_automatic,
        "devices": devices,
        "faults": faults,
    }


def _try_device(vendor: Vendor, index: int) -> tuple[str, tuple[str, str] | None]:
    import torch

    device = vendor._device(index)
    label, suspected = str(device), None
    try:
        label += f" ({vendor._device_name(index)})"
        suspected = vendor._missing_kernels(index)
        vendor._set_current(index)  # XLA aborts if one computation meets two devices
        square = torch.arange(4.0).reshape(2, 2).to(device)
        answer = (square @ square + 1).sum().item()
        if answer != 26:
            raise ArithmeticError(f"a sum that is 26 came out as {answer}")
    except Exception as error:
        cause = f"a small computation on {device} failed: {first_cause(error)}"
        if suspected:
            return f"{label} fails", (f"{suspected.cause}; {cause}", suspected.remedy)
        if "no kernel image" in cause or "invalid device function" in cause:
            return f"{label} fails", (f"torch has no kernels for it; {cause}", vendor._install)
        remedy = "Check the device with its vendor's tools, and that no other job holds it."
        return f"{label} fails", (cause, remedy)
    return f"{label} computes", None
