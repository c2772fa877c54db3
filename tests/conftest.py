import multiprocessing
import os
import sys
from collections import Counter

import pytest
import torch

from placement import _errors, device_manager, get_device
from placement._core import machine
from placement._select.chooser import global_chooser
from placement._simulator.settings import state
from tests.fakes import stacks
from tests.fakes.host import Host
from tests.project import Project
from tests.stacks.limits import LIMITS, limit_of
from tests.support import STEERING_VARIABLES, start_simulator

os.environ["JAX_PLATFORMS"] = "cpu"
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["torch"])  # or each worker would import it anew
_DEVICE_FIXTURES = {"device", "device_or_meta", "streamed", "compiling"}
_LIMITS_MET = pytest.StashKey[Counter]()


def pytest_addoption(parser):
    parser.addoption("--on", help="run the tests of moves on this device, such as xla:0")
    parser.addoption("--stack", choices=LIMITS, help="with --on: the stack behind that device")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--on")
    with_data = [chosen] if chosen else ["keeps parameters", "replaces parameters"]
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", with_data, indirect=True)
    if "device_or_meta" in metafunc.fixturenames:
        metafunc.parametrize("device_or_meta", with_data + ["meta"] * (not chosen), indirect=True)
    if "compiling" in metafunc.fixturenames:
        metafunc.parametrize(
            "compiling", [chosen] if chosen else ["cpu", "keeps parameters"], indirect=True
        )


def pytest_collection_modifyitems(config, items):
    """With --on, keep the tests that run on that device. The simulator would take its place."""
    device, stack = config.getoption("--on"), config.getoption("--stack")
    limits_met = config.stash[_LIMITS_MET] = Counter()

    def runs_there(item):
        if _DEVICE_FIXTURES.isdisjoint(item.fixturenames):
            return item.path.name in ("test_hardware.py", "test_xla.py", f"test_{stack}.py")
        if reason := stack and limit_of(stack, device, item.name):
            limits_met[reason] += 1
        return not reason

    if device:
        kept = dict.fromkeys(filter(runs_there, items))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


def pytest_terminal_summary(terminalreporter, config):
    for reason, count in config.stash.get(_LIMITS_MET, {}).items():
        terminalreporter.write_line(f"{count} deselected: {reason}")


def _device_for(request):
    if request.param.endswith("parameters"):
        return start_simulator(keep_parameters=request.param.startswith("keeps"))[1]
    return get_device(request.param)


@pytest.fixture
def streamed(request, host):
    """A device with streams and pinned memory."""
    if not (chosen := request.config.getoption("--on")):
        return start_simulator()[0]
    if not global_chooser.device(chosen).streams:
        pytest.skip("the device has no streams")
    return get_device(chosen)


@pytest.fixture
def compiling(request, host):
    """A device that runs kernel source."""
    device = _device_for(request)
    if global_chooser.device(device).backend.name not in ("cpu", "sim", "cuda", "rocm"):
        pytest.skip("kernel source does not compile for this device")
    return device


@pytest.fixture
def device(request, host):
    """A device that holds data, once in each of the two ways that `Module.to` can behave."""
    return _device_for(request)


@pytest.fixture
def device_or_meta(request, host):
    return _device_for(request)


@pytest.fixture
def forking(monkeypatch):
    """A loader's workers are forked, so its parts may be local functions and classes."""
    if sys.platform != "linux":
        pytest.skip("needs fork")
    context = multiprocessing.context._default_context  # noqa: SLF001
    monkeypatch.setattr(context, "_actual_context", multiprocessing.get_context("fork"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def sim(host):
    return start_simulator()


@pytest.fixture(autouse=True)
def host(request, monkeypatch, tmp_path_factory):
    """Each test starts as a new process would, on a machine with no accelerator."""
    monkeypatch.setattr(_errors, "_warned", {})
    monkeypatch.setattr(state, "preferred", False)
    made_up = Host(tmp_path_factory.mktemp("host"))
    if request.config.getoption("--on"):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # as exact as the CPU
    elif not request.node.get_closest_marker("real_machine"):
        monkeypatch.setattr(machine, "ROOT", made_up.root)
        for name in list(os.environ):
            if STEERING_VARIABLES.search(name):
                monkeypatch.delenv(name)
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(made_up.root))
        stacks.cpu_only(monkeypatch)
    device_manager.refresh()
    torch.manual_seed(0)
    yield made_up
    device_manager.refresh()
    if state.name:
        torch.accelerator.set_device_index(0)
