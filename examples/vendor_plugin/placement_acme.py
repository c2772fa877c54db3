"""Adds the made-up vendor Acme, whose package `torch_acme` registers the device type `acme`."""

from importlib import import_module
from importlib.util import find_spec

import torch

from placement.vendors import Vendor


class AcmeVendor(Vendor):
    name = "acme"
    device_type = "acme"
    distributed_backend = "gloo"

    def probe(self) -> int | str:
        if find_spec("torch_acme") is None:
            return "torch_acme is not installed"
        import_module("torch_acme")  # if this raises, the backend is reported as broken
        return torch.get_device_module("acme").device_count()
