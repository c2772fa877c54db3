"""The `placement` command. Only the device table imports torch."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from enum import Enum
from typing import Any

from placement._errors import PlacementError, first_cause
from placement._render import as_text, printable
from placement._version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="placement", description="List the devices that PyTorch can use here."
    )
    parser.add_argument("--version", action="version", version=f"placement {__version__}")
    parser.add_argument("--json", action="store_true", help="list the devices as JSON")
    commands = parser.add_subparsers(dest="command", metavar="[command]")
    about = "say why each backend is in use, absent, hidden or broken; exit with 1 on a fault"
    commands.add_parser("doctor", help=about, description=about)
    arguments = parser.parse_args(argv)

    if arguments.command == "doctor":
        if arguments.json:
            parser.error("--json goes with the list of devices, not with doctor")
        from placement._diagnose.doctor import examine_machine

        text, is_healthy = examine_machine()
        _show(text)
        return 0 if is_healthy else 1
    try:
        with redirect_stdout(sys.stderr):  # vendors' packages print as they load
            text = _as_json() if arguments.json else _as_table()
    except Exception as error:
        cause = str(error) if isinstance(error, PlacementError) else first_cause(error)
        print(f"placement: {printable(cause)}\nRun `placement doctor`.", file=sys.stderr)
        return 1
    _show(text)
    return 0


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _as_table() -> str:
    from placement.manager import device_manager

    return as_text(device_manager._table())


def _as_json() -> str:
    from placement._select.listing import default_device, list_devices
    from placement.manager import device_manager

    resolver = device_manager._resolver
    devices = []
    for device_id, (vendor, index, _), memory, is_default in list_devices(resolver):
        info = vendor._info(index)
        public = (field.name for field in fields(info) if not field.name.startswith("_"))
        facts = {name: _plain(getattr(info, name)) for name in public}
        if info.dlpack_device:
            facts["dlpack_device"] = list(map(int, info.dlpack_device))
        free = memory[0] if memory else None
        devices.append({"id": device_id, **facts, "free_memory": free, "default": is_default})
    default = _plain(default_device(resolver))
    listing = {"backend": device_manager.backend, "default": default, "devices": devices}
    return json.dumps(listing, indent=2)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, (int, str)):
        return value
    return str(value).removeprefix("torch.")
