"""The public names and their signatures. To change or remove one is to break users' programs."""

import inspect
import pkgutil
import re

import pytest
import torch

import placement
from placement import kernels, testing, vendors
from tests.support import ROOT, run

PROGRAM = kernels.Program("__global__ void f() {}")
OWNERS = {
    "placement": placement,
    "placement.manager": pkgutil.resolve_name("placement.manager"),
    "placement.vendors": vendors,
    "placement.kernels": kernels,
    "placement.testing": testing,
    "DeviceManager": placement.DeviceManager,
    "DeviceInfo": placement.DeviceInfo,
    "Vendor": vendors.Vendor,
    "a program": PROGRAM,
    "a program's kernel": PROGRAM["f"],
    "a @kernel": kernels.kernel(print),
}


def names(text):
    """Return table entries for names that have no signature to keep."""
    return dict.fromkeys(text.split())


# DEVICE stands for `device=`, whose default is private.
PUBLIC = {
    "placement": {
        "get_device": "(device_id=None, *, fallback=None, min_free_memory=None, DEVICE)",
        "set_device": "(device_id=None, *, DEVICE)",
        "to_device": "(tensor, device_id=None, *, dtype=None, non_blocking=False, skip_keys=(), "
        "arrays=False, keep_dtype=(), DEVICE)",
        "place": "(device_id=None, *, dtype=None, direct=False, skip_keys=(), keep_dtype=(), "
        "DEVICE)",
        "prefetch": "(batches, device_id=None, *, depth=2, dtype=None, skip_keys=(), "
        "arrays=False, keep_dtype=(), DEVICE)",
        "device_of": "(obj)",
        "where": "(obj=<unset>)",
        "reclaim": "()",
        "explain": "()",
        "DeviceManager": "(*, backend=None, vendors=None)",
        **names("device_manager DeviceInfo GPUVendor DLDeviceType"),
        **names("PlacementError DeviceUnavailableError PlacementWarning"),
    },
    "placement.manager": names("DeviceManager device_manager get_device set_device to_device"),
    "placement.vendors": names("Vendor"),
    "placement.kernels": {
        "kernel": "(function)",
        "Program": "(source, *, kernels=(), defines=None, fast_math=False, options=None, "
        "keep=None)",
        **names("KernelBackend CompileError"),
    },
    "placement.testing": {
        "simulate": "(name='sim', *, count=2, memory=None, keep_parameters=True, amp_dtype=None)",
        "transfer_counts": "()",
    },
    "DeviceManager": {
        "get_all_devices": "()",
        "is_available": "(index=0)",
        "get_device_str": "(device_id=<unset>, *, DEVICE)",
        "to_torch_device": "(device_id=0, *, DEVICE)",
        "move_tensor_to_device": "(tensor, device_id=0, *, DEVICE)",
        "info": "(device_id=None, *, DEVICE)",
        "memory": "(device_id=None, *, DEVICE)",
        "peak_memory": "(device_id=None, *, reset=False, DEVICE)",
        "autocast": "(dtype=None, device_id=None, *, DEVICE)",
        "grad_scaler": "(device_id=None, *, DEVICE)",
        "synchronize": "(device_id=None, *, DEVICE)",
        "empty_cache": "()",
        "mark_step": "()",
        "manual_seed": "(seed)",
        "rng_state": "()",
        "set_rng_state": "(state)",
        "refresh": "()",
        **names("backend gpu_vendor available_devices distributed_backend compile_options"),
    },
    "DeviceInfo": {
        "supports": "(dtype)",
        "align_words": "(word_size)",
        **names("device index name vendor backend kind arch runtime_version total_memory"),
        **names("integrated compute_units warp_size max_threads_per_block max_block_dims"),
        **names("max_grid_dims shared_memory_per_block shared_memory_banks kernel_backends"),
        **names("dlpack_device amp_dtype"),
    },
    "Vendor": {
        "probe": "()",
        "mark_step": "()",
        **names("name device_type gpu_vendor distributed_backend has_float64"),
    },
    "a program": {"set_constant": "(name, tensor)", "compile_for": "(arch)", **names("source")},
    "a program's kernel": {
        "prepare": "(global_size, local_size=None)",
        "max_threads_per_block": "(device)",
    },
    "a @kernel": names("register using"),
}
MEMBERS = {
    "placement:GPUVendor": {
        "NVIDIA": 1,
        "AMD": 2,
        "MooreThreads": 3,
        "MUSA": 3,
        "MetaX": 4,
        "Unknown": 6,
        "Intel": 7,
        "AWS": 8,
        "Apple": 9,
        "Google": 10,
        "Huawei": 11,
        "Cambricon": 12,
        "Hygon": 13,
        "Iluvatar": 14,
        "THead": 15,
    },
    "placement:DLDeviceType": {
        "kDLCPU": 1,
        "kDLCUDA": 2,
        "kDLCUDAHost": 3,
        "kDLOpenCL": 4,
        "kDLVulkan": 7,
        "kDLMetal": 8,
        "kDLVPI": 9,
        "kDLROCM": 10,
        "kDLROCMHost": 11,
        "kDLExtDev": 12,
        "kDLCUDAManaged": 13,
        "kDLOneAPI": 14,
        "kDLWebGPU": 15,
        "kDLHexagon": 16,
        "kDLMAIA": 17,
        "kDLTrn": 18,
        "kDLTPU": 19,
        "kDLTPUHost": 20,
        "kDLAscend": 21,
    },
    "placement.kernels:KernelBackend": {
        name: name
        for name in ("cuda", "rocm", "musa", "mps", "nki", "pallas", "jax", "triton", "torch")
    },
}


def public_names(owner):
    if inspect.ismodule(owner):
        imported = {}
        exec(f"from {owner.__name__} import *", imported)
        return set(imported) - {"__builtins__"}
    every = [*dir(owner), *getattr(owner, "__annotations__", ())]
    return {name for name in every if not name.startswith("_")}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace("device=<unset>", "DEVICE")


@pytest.mark.parametrize("owner", PUBLIC)
def test_the_names(owner):
    assert public_names(OWNERS[owner]) == set(PUBLIC[owner])


@pytest.mark.parametrize("owner", PUBLIC)
def test_the_signatures(owner):
    expected = {name: text for name, text in PUBLIC[owner].items() if text}
    assert {name: signature(getattr(OWNERS[owner], name)) for name in expected} == expected


@pytest.mark.parametrize("enum", MEMBERS)
def test_the_members_of_enums(enum):
    members = pkgutil.resolve_name(enum).__members__
    assert {name: member.value for name, member in members.items()} == MEMBERS[enum]


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        (placement.PlacementError, RuntimeError),
        (placement.DeviceUnavailableError, placement.PlacementError),
        (kernels.CompileError, placement.PlacementError),
        (placement.PlacementWarning, UserWarning),
    ],
)
def test_the_bases_of_errors(kind, base):
    assert issubclass(kind, base)


def test_the_fields_of_rows_and_counts(sim):
    (row,) = placement.where(torch.ones(1))
    assert row._fields == ("path", "device", "dtype", "shape", "nbytes")
    assert testing.transfer_counts()._fields == ("up", "down", "across", "waits")


def test_what_ipython_calls():
    assert signature(placement.load_ipython_extension) == "(shell)"
    assert signature(placement.unload_ipython_extension) == "(shell)"


@pytest.mark.slow
def test_what_a_type_checker_sees(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "import numpy, torch\n"
        "from placement import to_device, to_devise\n"
        "from placement.kernels import Program, Programme\n"
        "reveal_type(to_device(numpy.ones(2), device=0))\n"
        "reveal_type(to_device(torch.nn.Parameter()))\n"
        "reveal_type(to_device([1]))\n"
    )
    output = run("-m", "mypy", "--follow-imports=silent", tmp_path / "use.py", status=1, cwd=ROOT)
    assert re.findall(r'no attribute "(\w+)"', output) == ["to_devise", "Programme"]
    assert re.findall(r'Revealed type is "[\w.]*?(\w+)[\["]', output) == [
        "Tensor",
        "Parameter",
        "list",
    ]
