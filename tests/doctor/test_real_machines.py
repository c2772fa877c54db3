"""Machines from vendors' bug reports: each gets its own remedy, and a healthy one no warning.

`test_causes.py` shows that the doctor prints the warning's words, so few of these start it.
"""

import os
import sys

import pytest
import torch

from placement import DeviceUnavailableError, PlacementWarning, get_device
from tests.doctor.test_causes import run_doctor
from tests.fakes import stacks
from tests.fakes.host import AMAZON, AMD, GOOGLE, INTEL
from tests.support import CPU

pytestmark = pytest.mark.filterwarnings("error::placement.PlacementWarning")

STRIX_HALO, STRIX_POINT, RAPHAEL = 0x1586, 0x150E, 0x164E
BUILDS = {
    "cpu": stacks.cpu_only,
    "cuda": lambda patch: stacks.cuda(patch, []),
    "rocm": lambda patch: stacks.rocm(patch, free=()),
    "xpu": lambda patch: stacks.xpu(patch, count=0),
}


def the_warning():
    with pytest.warns(PlacementWarning) as caught:
        get_device()
    (warning,) = caught
    return str(warning.message)


# Built-in GPUs


@pytest.mark.parametrize("build", ["cpu", "cuda"])
def test_strix_halo_needs_a_rocm_build(build, host, monkeypatch):
    host.plug_in(AMD, STRIX_HALO, driver="amdgpu")
    BUILDS[build](monkeypatch)
    assert "Install a ROCm build" in the_warning()


@pytest.mark.parametrize("model", [STRIX_HALO, STRIX_POINT])
def test_a_built_in_radeon_is_left_out_of_a_container(model, host, monkeypatch):
    host.plug_in(AMD, model, driver="amdgpu")
    host.touch("/.dockerenv")
    BUILDS["rocm"](monkeypatch)
    assert "--device /dev/kfd" in the_warning()


@pytest.mark.parametrize(
    ("model", "build"), [(RAPHAEL, "rocm"), (RAPHAEL, "cpu"), (STRIX_POINT, "cuda")]
)
def test_a_small_radeon_earns_no_warning(model, build, host, monkeypatch):
    host.plug_in(AMD, model, driver="amdgpu")
    BUILDS[build](monkeypatch)
    assert get_device() == CPU


@pytest.fixture
def locked_built_in_arc(host, monkeypatch):
    host.plug_in(INTEL, 0x7D55, driver="i915", address="0000:00:02.0")
    host.touch("/dev/dri/renderD128")
    access = os.access  # root may open anything
    monkeypatch.setattr(
        os, "access", lambda path, *a, **k: "renderD" not in str(path) and access(path, *a, **k)
    )


def test_a_built_in_arc_may_not_be_opened(locked_built_in_arc, monkeypatch):
    BUILDS["xpu"](monkeypatch)
    assert "Join the group" in the_warning()


@pytest.mark.parametrize("build", ["cpu", "cuda", "rocm"])
def test_a_built_in_arc_matters_to_no_other_build(build, locked_built_in_arc, host, monkeypatch):
    host.install("intel_extension_for_pytorch", version="1.13.0")
    monkeypatch.syspath_prepend(host.site)
    BUILDS[build](monkeypatch)
    assert get_device() == CPU


def test_a_discrete_arc_is_judged_before_a_built_in_one(locked_built_in_arc, host, monkeypatch):
    host.plug_in(INTEL, 0xE20B)
    BUILDS["xpu"](monkeypatch)
    assert "the driver is missing" in the_warning()


# WSL 2


@pytest.mark.parametrize(("build", "remedy"), [("rocm", "librocdxg"), ("xpu", "Level Zero")])
def test_a_build_for_a_gpu_finds_none_in_wsl(build, remedy, host, monkeypatch):
    host.become_wsl()
    BUILDS[build](monkeypatch)
    assert remedy in the_warning()


@pytest.mark.parametrize("node", [True, False])
def test_wsl_is_never_asked_for_the_node_of_native_linux(node, host, monkeypatch):
    host.become_wsl(node=node)
    host.touch("/.dockerenv")
    BUILDS["rocm"](monkeypatch)
    warning = the_warning()
    assert "/dev/kfd" not in warning
    assert ("--device /dev/dxg" in warning) == (not node)


@pytest.mark.parametrize("build", ["cpu", "cuda"])
def test_the_default_wheels_earn_no_warning_in_wsl(build, host, monkeypatch):
    host.become_wsl()
    BUILDS[build](monkeypatch)
    assert get_device() == CPU


def test_a_gpu_may_be_hidden_in_wsl(host, monkeypatch):
    host.become_wsl()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    BUILDS["rocm"](monkeypatch)
    assert get_device() == CPU


# ONEAPI_DEVICE_SELECTOR


@pytest.fixture
def idle_arc(host, monkeypatch):
    host.plug_in(INTEL, 0x56A0, driver="i915")
    host.touch("/dev/dri/renderD128")
    BUILDS["xpu"](monkeypatch)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *[(v, "is malformed") for v in ("level_zero:gpu:0", "level_zero", "0", "")],
        *[(v, "selects no Level Zero") for v in ("opencl:*", "*:cpu", "!*:gpu", "*:*;!*:*")],
        *[(v, "may leave no GPU") for v in ("level_zero:3", "!level_zero:0")],
    ],
)
def test_a_selector_that_leaves_no_gpu_is_named(value, cause, idle_arc, monkeypatch):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", value)
    assert f"ONEAPI_DEVICE_SELECTOR={value!r} {cause}" in the_warning()


@pytest.mark.parametrize(
    "value", ["level_zero:0,1", "LEVEL_ZERO:GPU", "opencl:gpu;level_zero:*", "!opencl:*", "!*:cpu"]
)
def test_a_sound_selector_is_not_blamed(value, idle_arc, monkeypatch):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", value)
    assert "ONEAPI" not in the_warning()


def test_a_selector_is_no_fault_without_a_gpu(monkeypatch):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "opencl:cpu")
    BUILDS["xpu"](monkeypatch)
    assert get_device() == CPU


def test_the_doctor_lists_a_selector(host):
    report = run_doctor(host, status=0, ONEAPI_DEVICE_SELECTOR="opencl:*")
    assert "ONEAPI_DEVICE_SELECTOR='opencl:*'" in report.splitlines()


# A runtime that will not start


def refuse():
    raise RuntimeError("made-up words")  # no report shows what torch_xla says, so none is matched


@pytest.fixture
def failing_neuron(host, monkeypatch):
    stacks.neuron_xla(monkeypatch)
    monkeypatch.setattr(sys.modules["torch_xla"], "device_count", refuse)


def test_busy_neuron_cores_need_no_new_package(failing_neuron, host):
    host.plug_in(AMAZON, 0x7264, driver="neuron")
    host.touch("/dev/neuron0")
    warning = the_warning()
    assert "RuntimeError: made-up words" in warning
    assert "NEURON_RT_VISIBLE_CORES" in warning
    assert "Install" not in warning


@pytest.mark.parametrize(
    ("driver", "remedy"), [(None, "Install AWS's driver"), ("neuron", "--device /dev/neuron0")]
)
def test_cores_that_are_out_of_reach_are_not_called_busy(driver, remedy, failing_neuron, host):
    host.plug_in(AMAZON, 0x7264, driver=driver)
    assert remedy in the_warning()


def test_a_tpu_may_be_busy_too(host, monkeypatch):
    host.plug_in(GOOGLE, 0x0063, driver="vfio-pci")
    stacks.tpu_xla(monkeypatch)
    monkeypatch.setattr(sys.modules["torch_xla"], "device_count", refuse)
    assert "Another process may hold the chips" in the_warning()


def test_a_package_that_fails_to_load_is_not_called_busy(host, monkeypatch):
    host.plug_in(AMAZON, 0x7264, driver="neuron")
    host.touch("/dev/neuron0")
    host.install("torch_neuronx", "raise RuntimeError('no such op')", version=torch.__version__)
    monkeypatch.syspath_prepend(host.site)
    assert "Install torch-neuronx" in the_warning()


def test_a_selector_is_named_where_the_count_raises(idle_arc, monkeypatch):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu:0")
    monkeypatch.setattr(torch.xpu, "device_count", refuse)
    assert "Unset ONEAPI_DEVICE_SELECTOR" in the_warning()


# A shared library that is missing


def lacking(library):
    """The source of a package that hides the loader's error behind its own, as torch_musa does."""
    error = f"{library}: cannot open shared object file: No such file or directory"
    return f"raise ImportError('the extension did not load') from ImportError({error!r})"


@pytest.mark.parametrize(
    ("backend", "library", "remedy"),
    [
        ("musa", "libmusa.so.4.0", "MUSA driver and SDK"),
        ("musa", "libsrv_um_MUSA.so", "MUSA driver and SDK"),
        ("musa", "libmccl.so.2", "MUSA driver and SDK"),
        ("musa", "libmusa_python.so.1", "Install torch_musa together with"),
        ("musa", "libtorch_cuda.so", "Install torch_musa together with"),
        ("npu", "libhccl.so", "CANN toolkit, and source its set_env.sh"),
        ("npu", "libascendcl.so", "CANN toolkit, and source its set_env.sh"),
        ("npu", "libascend_hal.so", "mount the host's /usr/local/Ascend/driver"),
        ("mlu", "libcnrt.so", "Install what provides libcnrt.so"),
    ],
)
def test_the_remedy_is_what_provides_the_library(backend, library, remedy, host, monkeypatch):
    host.install(f"torch_{backend}", lacking(library), version=torch.__version__)
    monkeypatch.syspath_prepend(host.site)
    with pytest.raises(DeviceUnavailableError, match=remedy):
        get_device(backend)


def test_a_mismatch_beside_a_missing_library_gets_both_remedies(host, monkeypatch):
    host.install("torch_npu", lacking("libhccl.so"), version="1.11.0")
    monkeypatch.syspath_prepend(host.site)
    with pytest.raises(DeviceUnavailableError, match="CANN.*the torch_npu that matches torch"):
        get_device("npu")


def test_a_vendors_torch_that_lacks_its_toolkit_is_not_to_be_replaced(host):
    host.install("torch", lacking("libmupti.so.0.2"))
    report = run_doctor(host, status=1, without_torch=True)
    assert "remedy: Install what provides libmupti.so.0.2" in report


def test_a_radeons_container_needs_the_render_nodes_too(host, monkeypatch):
    host.plug_in(AMD, driver="amdgpu")
    host.touch("/dev/kfd")
    host.touch("/.dockerenv")
    BUILDS["rocm"](monkeypatch)
    assert "(/dev/dri/renderD* is missing)" in the_warning()


def test_in_wsl_a_wrong_index_is_blamed_before_the_runtime(host, monkeypatch):
    host.become_wsl()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    BUILDS["rocm"](monkeypatch)
    assert "Unset HIP_VISIBLE_DEVICES" in the_warning()


def test_a_card_for_a_virtual_machine_needs_no_new_driver(host, monkeypatch):
    host.plug_in(INTEL, 0x56A0, driver="vfio-pci")
    BUILDS["xpu"](monkeypatch)
    assert "for a virtual machine" in the_warning()


def test_cores_that_pjrt_device_passes_over_need_no_new_package(host, monkeypatch):
    host.plug_in(AMAZON, 0x7264, driver="neuron")
    host.touch("/dev/neuron0")
    stacks.neuron_xla(monkeypatch)
    stacks.xla(monkeypatch, "CPU")
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert "Unset PJRT_DEVICE" in the_warning()
