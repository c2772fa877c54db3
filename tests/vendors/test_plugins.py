"""What a plug-in's `Vendor` can say and do."""

import torch

from placement import DeviceManager, GPUVendor, prefetch
from placement.vendors import Vendor
from tests.support import warns_once


class OnTheSimulator(Vendor):
    name, device_type = "acme", "sim"


def test_a_vendors_defaults():
    vendor = OnTheSimulator()
    assert vendor.gpu_vendor is GPUVendor.Unknown
    assert vendor.distributed_backend == "gloo"
    assert vendor.has_float64 is True
    assert vendor.mark_step() is None


def test_a_vendor_has_no_hidden_members():
    assert [name for name in vars(Vendor) if name.startswith("_") and name[1] != "_"] == []


def test_a_plugin_may_have_private_members_of_its_own(sim):
    class Private(OnTheSimulator):
        def __init__(self):
            self._module = self._device = self._info = self._memory = self._call = "its own"

    manager = DeviceManager(vendors=[Private()])
    assert (
        manager.move_tensor_to_device(torch.ones(1), 1).device == manager.info(1).device == sim[1]
    )
    assert manager.memory(1)[1] == 2**34


def test_a_plugin_may_lack_float64(sim):
    class Narrow(OnTheSimulator):
        def probe(self):
            self.has_float64 = False
            return super().probe()

    manager = DeviceManager(vendors=[Narrow()])
    with warns_once("no float64"):
        moved = manager.move_tensor_to_device([torch.ones(1).double(), torch.ones(1).double()])
        moved.append(manager.move_tensor_to_device(torch.ones(1).double()))
        moved.append(manager.move_tensor_to_device(torch.nn.Linear(1, 1).double()).weight)
    assert {(tensor.device, tensor.dtype) for tensor in moved} == {(sim[0], torch.float32)}


class Lazy(OnTheSimulator):
    steps = 0

    def mark_step(self):
        self.steps += 1


LAZY = Lazy()


def test_a_plugin_gets_its_step_marks(sim):
    DeviceManager(vendors=[lazy := Lazy()]).mark_step()
    assert lazy.steps == 1


def test_prefetch_marks_a_plugins_steps(sim, host, monkeypatch):
    host.install("lazy_plugin", entry_points=f"[placement.vendors]\nacme = {__name__}:LAZY")
    monkeypatch.syspath_prepend(host.site)
    monkeypatch.setattr(LAZY, "steps", 0)
    assert [LAZY.steps for _ in prefetch([torch.ones(1)] * 3)] == [0, 1, 2]


def test_a_plugin_with_no_probe_and_no_module_is_absent():
    class Missing(Vendor):
        name = device_type = "missing"

    assert DeviceManager(vendors=[Missing()]).backend == "cpu"


def test_a_plugin_on_the_cpu_keeps_its_indices():
    class Sockets(Vendor):
        name, device_type = "sockets", "cpu"

        def probe(self):
            return 2

    assert DeviceManager(vendors=[Sockets()]).get_device_str(1) == "cpu:1"


def test_a_probe_may_build_on_the_default_and_choose_the_distributed_backend(sim):
    class Probing(OnTheSimulator):
        def probe(self):
            self.distributed_backend = "found late"
            return super().probe() - 1

    assert DeviceManager(vendors=[OnTheSimulator()]).available_devices == [0, 1]
    manager = DeviceManager(vendors=[Probing()])
    assert manager.available_devices == [0]
    assert (manager.distributed_backend, manager.info(0).name) == ("found late", "Simulated")
