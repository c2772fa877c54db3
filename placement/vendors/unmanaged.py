"""A device that works in this process but belongs to no vendor, such as `meta` or `lazy`."""

from __future__ import annotations

import torch

from placement.vendors.base import Vendor


class UnmanagedVendor(Vendor):
    def __init__(self, device: torch.device) -> None:
        self.name = self.device_type = device.type
        self._only_device = device

    def _device(self, index: int) -> torch.device:
        return self._only_device
