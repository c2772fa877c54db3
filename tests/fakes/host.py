"""A made-up machine: a PCI tree as Linux's sysfs lays it out, and packages on the path."""

import os
import textwrap

import pytest

NVIDIA, AMD, INTEL, MOORE_THREADS, AMAZON, GOOGLE = 0x10DE, 0x1002, 0x8086, 0x1ED5, 0x1D0F, 0x1AE0


class Host:
    def __init__(self, root):
        self.root, self.site = root, root / "site"
        self._bus = root / "sys/bus/pci/devices"
        self._bus.mkdir(parents=True)
        self.site.mkdir()

    def plug_in(self, maker, model=0x744C, *, driver=None, address=None, device_class=0x030000):
        if os.name == "nt":
            pytest.skip("sysfs has names that Windows forbids")
        folder = self._bus / (address or f"0000:{len(list(self._bus.iterdir())) + 1:02x}:00.0")
        folder.mkdir()
        for name, value in (("vendor", maker), ("device", model), ("class", device_class)):
            (folder / name).write_text(f"{value:#06x}\n")
        if driver:
            (folder / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")

    def become_wsl(self, *, node=True):
        """WSL 2 shows any maker's GPU as one chip of Microsoft's (microsoft/WSL#9821)."""
        self.plug_in(0x1414, 0x008E, driver="dxgkrnl", device_class=0x030200)
        if node:
            self.touch("/dev/dxg")

    def touch(self, path, text=""):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def install(self, package, source="", *, version="1.0", entry_points=""):
        (self.site / f"{package}.py").write_text(textwrap.dedent(source))
        metadata = self.site / f"{package}-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        (metadata / "entry_points.txt").write_text(entry_points)
