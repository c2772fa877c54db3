import dataclasses

import numpy as np
import pytest
import torch

from placement import (
    DeviceUnavailableError,
    DLDeviceType,
    device_manager,
    get_device,
    to_device,
)
from tests.cuda.stand_ins import Card
from tests.fakes import stacks
from tests.support import CPU


@pytest.mark.parametrize(
    ("capability", "amp_dtype"), [((6, 1), None), ((7, 5), torch.float16), ((9, 0), torch.bfloat16)]
)
def test_an_nvidia_card(capability, amp_dtype, monkeypatch):
    stacks.cuda(monkeypatch, [Card(capability=capability)])
    info = device_manager.info()
    assert (info.arch, info.amp_dtype) == ("sm_{}{}".format(*capability), amp_dtype)
    assert info.supports(torch.bfloat16) == (amp_dtype is torch.bfloat16)
    assert (info.kind, info.runtime_version, info.compute_units) == ("gpu", "12.8", 108)
    assert (info.warp_size, info.max_block_dims, info.shared_memory_banks) == (
        32,
        (1024, 1024, 64),
        32,
    )
    assert [info.align_words(size) for size in (4, 16, 12, 256)] == [32, 8, 32, 1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "other"
    with pytest.raises(ValueError, match="word_size"):
        info.align_words(0)


@pytest.mark.parametrize(("arch", "warp_size"), [("gfx942", 64), ("gfx1100", 32)])
def test_an_amd_card(arch, warp_size, monkeypatch):
    stacks.rocm(monkeypatch, arch=arch)
    info = device_manager.info()
    assert (info.arch, info.warp_size, info.dlpack_device) == (arch, warp_size, (10, 0))


def test_what_nobody_reports_is_none(monkeypatch):
    stacks.metax(monkeypatch)
    info = device_manager.info()
    assert info.arch is info.warp_size is info.max_grid_dims is info.align_words(4) is None


def test_a_tpus_warp_is_its_lanes(monkeypatch):
    stacks.tpu_xla(monkeypatch)
    assert (device_manager.info().warp_size, device_manager.info().kind) == (128, "accelerator")


@pytest.mark.parametrize(("flags", "amp_dtype"), [("avx2", None), ("amx_bf16", torch.bfloat16)])
def test_a_cpu_gets_bfloat16_only_with_the_instructions(flags, amp_dtype, host):
    host.touch("/proc/cpuinfo", f"model name\t: Made Up\nflags\t: fpu {flags}\n")
    info = device_manager.info()
    assert (info.name, info.amp_dtype, info.dlpack_device) == ("Made Up", amp_dtype, (1, 0))


def test_the_codes_are_those_of_the_standard():
    theirs = pytest.importorskip("tvm_ffi").DLDeviceType
    assert {c.name: c.value for c in theirs}.items() <= {
        c.name: c.value for c in DLDeviceType
    }.items()


def test_cudas_and_rocms_codes_stay_apart(monkeypatch):
    stacks.rocm(monkeypatch)
    assert get_device((DLDeviceType.kDLROCM, 1)) == get_device("cuda:1")
    for device_id in ((2, 0), "nvptx"):
        with pytest.raises(DeviceUnavailableError):
            get_device(device_id)


@pytest.mark.parametrize(
    ("spelling", "fake", "expected"),
    [
        ("nvptx:1", "cuda", "cuda:1"),
        ("metal", "mps", "mps:0"),
        ("oneapi", "xpu", "xpu:0"),
        ("trn:1", "neuron_xla", "xla:1"),
        ("llvm", "cuda", "cpu"),
    ],
)
def test_tvms_spellings(spelling, fake, expected, monkeypatch):
    getattr(stacks, fake)(monkeypatch)
    assert get_device(spelling) == torch.device(expected)


def test_host_codes_real_devices_that_torch_lacks_and_unknown_codes():
    assert {get_device(i) for i in ((3, 0), (11, 1), np.ones(1))} == {CPU}
    for device_id in ("vulkan:0", (7, 0), "webgpu"):
        with pytest.raises(DeviceUnavailableError):
            get_device(device_id)
    with pytest.raises(ValueError, match="not a DLPack device"):
        get_device((5, 0))


def test_real_tvm_devices_and_tensors(sim, monkeypatch):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    stacks.cuda(monkeypatch)
    named = [get_device(tvm_ffi.device(name)) for name in ("cpu", "cuda:1", "ext_dev:1")]
    assert named == [CPU, torch.device("cuda:1"), sim[1]]
    assert to_device(tvm_ffi.from_dlpack(np.arange(3)), 1).tolist() == [0, 1, 2]


def test_real_jax_arrays(device):
    array = pytest.importorskip("jax.numpy").arange(3, dtype="bfloat16")
    assert get_device(array) == CPU
    assert to_device(array, "cpu").data_ptr() == array.unsafe_buffer_pointer()
    for moved in to_device([array, np.asarray(array)], device, arrays=True):
        assert (moved.device, moved.dtype, moved.tolist()) == (device, torch.bfloat16, [0, 1, 2])


def test_numpy_arrays_give_the_right_values(device):
    base = np.arange(6, dtype=np.float32).reshape(2, 3)
    fields = np.array([(1, 2.0), (3, 4.0)], dtype="i1,f4")
    awkward = [
        base.T,
        base[::-1],
        base.astype(">f4"),
        np.broadcast_to(base, (2, 2, 3)),
        fields["f1"],
    ]
    for array in (*awkward, np.array(2.0, np.float32), np.empty((0, 2), bool)):
        moved = to_device(array, device)
        assert moved.device == device and moved.tolist() == array.tolist()
    assert to_device(base, "cpu").data_ptr() == base.ctypes.data


def test_arrays_in_containers(device):
    numeric, names = np.ones(2), np.array(["a"])
    batch = {"x": numeric, "again": (numeric,), "names": names}
    assert to_device(batch, device) is batch
    moved = to_device(batch, device, arrays=True, dtype=torch.float32)
    assert moved["x"] is moved["again"][0] and moved["names"] is names
    assert (moved["x"].device, moved["x"].dtype) == (device, torch.float32)


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([None]), np.ma.array([1], mask=[1])])
def test_an_array_that_no_tensor_can_stand_for(array):
    with pytest.raises(TypeError, match="cannot become a tensor"):
        to_device(array, "meta")


class Exported:
    """An array of another library, which offers only DLPack."""

    def __init__(self):
        self.array = np.arange(3, dtype="float32")

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_an_array_that_offers_only_dlpack_is_treated_as_numpys(device):
    array = Exported()
    assert to_device([array, torch.ones(1)], device)[0] is array
    for moved in (to_device(array, device), *to_device({"x": [array]}, device, arrays=True)["x"]):
        assert (moved.device, moved.dtype, moved.tolist()) == (device, torch.float32, [0, 1, 2])
