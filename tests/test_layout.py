"""The package's shape: its import order, its public names, and what importing it does."""

import ast
import graphlib
import inspect
import re

import pytest

import placement
from placement import (
    kernels,
    testing,
    vendors,
)
from tests.support import (
    ROOT,
    run,
    run_code,
)

DOORS = {"__init__", "__main__", "_cli", "_notebook", "_pytest_plugin", "testing"}
LEAVES = {"_core", "_errors", "_info", "_dlpack", "_version"}
FOR_FEATURES = {"manager", "_select", "_move", "_walk"}
# Besides itself and the leaves.
MAY_IMPORT = {
    **dict.fromkeys(["_place", "_prefetch", "_redirect", "kernels"], FOR_FEATURES),
    "_diagnose": {"manager", "_select", "_walk"},
    "_doctor": {"_select", "vendors"},
    "manager": {"_select", "_move"},
    "_select": {"vendors"},
    "vendors": {"_simulator"},
    "_move": {"_walk"},
    **dict.fromkeys(["_walk", "_simulator", *LEAVES], set()),
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "placement").rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            source = f"placement.{node.module}" if node.level else node.module
            names = (f"{source}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else source for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def part_of(module):
    return [*module.split("."), "__init__"][1]


@pytest.mark.parametrize("module", [module for module in FILES if part_of(module) not in DOORS])
def test_a_room_imports_only_what_it_may(module):
    room = part_of(module)
    imported = {part_of(other) for other in imports_of(module) if other in FILES}
    assert imported <= {room, *MAY_IMPORT[room], *LEAVES}


def test_there_are_no_cycles():
    graph = {module: set(imports_of(module)) & set(FILES) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


# Within the mover, a phase may import only the values and tools of earlier ones.
LATER_PHASES = {
    "plan": ("overrides.outcome", "transfer.copies", "commit", "rollback.undo", "pipeline"),
    "rules": ("overrides", "transfer.copier", "transfer.copies", "commit", "rollback", "pipeline"),
    "overrides": ("transfer.copies", "commit", "rounds", "pipeline"),
    "transfer": ("overrides", "commit", "rounds", "pipeline"),
}


@pytest.mark.parametrize("phase", LATER_PHASES)
def test_a_phase_of_a_move_knows_no_later_one(phase):
    modules = [module for module in FILES if module.startswith(f"placement._move.{phase}")]
    later = tuple(f"placement._move.{name}" for name in LATER_PHASES[phase])
    assert [
        name for module in modules for name in imports_of(module) if name.startswith(later)
    ] == []


MAY_NAME_A_VENDOR = ("placement.vendors", "placement._simulator.as_cuda", "placement._redirect")


@pytest.mark.parametrize("module", [m for m in FILES if not m.startswith(MAY_NAME_A_VENDOR)])
def test_only_vendors_know_a_vendor(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Attribute):
            assert node.attr not in {"cuda", "xpu", "mps", "musa", "neuron", "hip", "NVIDIA", "AMD"}
    assert not any(name.startswith(("torch_", "pynvml", "intel_")) for name in imports_of(module))


def test_importing_does_nothing():
    output = run_code("""
        import os, sys
        import placement, placement._cli, placement._doctor.doctor
        print("torch" in sys.modules)
        import torch
        before, loaded = dict(os.environ), set(sys.modules)
        from placement import *
        new = set(sys.modules) - loaded
        print(dict(os.environ) == before, "placement.vendors" in sys.modules)
        print([name for name in new if name.startswith(("rich", "psutil", "pynvml", "torch."))])
    """)
    assert output == "False\nTrue False\n[]\n"


def public(thing):
    names = [*dir(thing), *getattr(thing, "__annotations__", ())]
    return {name for name in names if not name.startswith("_")}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def test_the_public_names():
    assert set(placement.__all__) == {
        *("get_device", "set_device", "to_device", "place", "prefetch", "device_of", "where"),
        *("explain", "DeviceManager", "device_manager", "GPUVendor", "DeviceInfo", "DLDeviceType"),
        *("PlacementError", "DeviceUnavailableError", "PlacementWarning", "reclaim"),
    }
    assert (vendors.__all__, kernels.__all__, testing.__all__) == (
        ["Vendor"],
        ["CompileError", "KernelBackend", "Program", "kernel"],
        ["simulate", "transfer_counts"],
    )
    assert public(vendors.Vendor) == {
        "name",
        "device_type",
        "gpu_vendor",
        "distributed_backend",
        "has_float64",
        "probe",
        "mark_step",
    }
    assert public(placement.device_manager) == {
        *("gpu_vendor", "available_devices", "get_all_devices", "is_available", "get_device_str"),
        *("to_torch_device", "move_tensor_to_device", "backend", "distributed_backend", "info"),
        *("memory", "synchronize", "empty_cache", "mark_step", "manual_seed", "compile_options"),
        *("refresh", "autocast", "grad_scaler", "rng_state", "set_rng_state", "peak_memory"),
    }
    program = kernels.Program("__global__ void f() {}")
    assert public(program) == {"source", "set_constant", "compile_for"}
    assert public(program["f"]) == {"prepare", "max_threads_per_block"}
    assert public(kernels.kernel(print)) == {"register", "using"}
    assert [vendor.value for vendor in placement.GPUVendor] == [1, 2, 3, 4, *range(6, 16)]


def test_the_public_signatures():
    manager = placement.DeviceManager
    expected = {
        placement.get_device: "(device_id=None, *, fallback=None, min_free_memory=None, DEVICE)",
        placement.set_device: "(device_id=None, *, DEVICE)",
        placement.to_device: "(tensor, device_id=None, *, dtype=None, non_blocking=False, "
        "skip_keys=(), arrays=False, keep_dtype=(), DEVICE)",
        placement.place: "(device_id=None, *, dtype=None, direct=False, skip_keys=(), "
        "keep_dtype=(), DEVICE)",
        placement.prefetch: "(batches, device_id=None, *, depth=2, dtype=None, skip_keys=(), "
        "arrays=False, keep_dtype=(), DEVICE)",
        placement.device_of: "(obj)",
        placement.where: "(obj=<unset>)",
        placement.reclaim: "()",
        placement.explain: "()",
        manager: "(*, backend=None, vendors=None)",
        manager.is_available: "(index=0)",
        manager.get_device_str: "(device_id=<unset>, *, DEVICE)",
        manager.to_torch_device: "(device_id=0, *, DEVICE)",
        manager.move_tensor_to_device: "(tensor, device_id=0, *, DEVICE)",
        manager.info: "(device_id=None, *, DEVICE)",
        manager.memory: "(device_id=None, *, DEVICE)",
        manager.peak_memory: "(device_id=None, *, reset=False, DEVICE)",
        manager.autocast: "(dtype=None, device_id=None, *, DEVICE)",
        manager.grad_scaler: "(device_id=None, *, DEVICE)",
        manager.synchronize: "(device_id=None, *, DEVICE)",
        manager.manual_seed: "(seed)",
        testing.simulate: "(name='sim', *, count=2, memory=None, keep_parameters=True, "
        "amp_dtype=None)",
    }
    assert {f: signature(f).replace("device=<unset>", "DEVICE") for f in expected} == expected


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
