"""What a plug-in's `Vendor` can say and do."""

import pytest
import torch

from placement import DeviceManager, DeviceUnavailableError, PlacementWarning, prefetch
from placement.vendors import Vendor


class OnTheSimulator(Vendor):
    name, device_type = "acme", "sim"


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
    with pytest.warns(PlacementWarning, match="no float64"):
        assert manager.move_tensor_to_device(torch.ones(1).double()).dtype == torch.float32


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


@pytest.mark.parametrize("own", [False, lambda self, device: 1 / 0])
def test_an_older_plugin_may_use_the_new_names_for_itself(own, sim):
    older = type("Older", (OnTheSimulator,), {"mark_step": own, "has_float64": None})
    manager = DeviceManager(vendors=[older()])
    manager.mark_step()
    assert manager.move_tensor_to_device(torch.ones(1).double()).dtype == torch.float64


def test_a_plugin_on_the_cpu_keeps_its_indices():
    class Sockets(Vendor):
        name, device_type = "sockets", "cpu"

        def probe(self):
            return 2

    assert DeviceManager(vendors=[Sockets()]).get_device_str(1) == "cpu:1"


def test_a_plugin_that_renames_itself_keeps_its_reason():
    class Renaming(OnTheSimulator):
        def probe(self):
            self.name = "acme2"
            return "no card"

    with pytest.raises(DeviceUnavailableError, match="acme2 is absent: no card"):
        DeviceManager(backend="acme", vendors=[Renaming()]).to_torch_device(0)
