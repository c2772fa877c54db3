import csv
import sys

import pytest
import torch

from placement import (
    DeviceManager,
    DeviceUnavailableError,
    GPUVendor,
    PlacementError,
    PlacementWarning,
    device_manager,
    get_device,
    set_device,
    to_device,
)
from placement.vendors import Vendor
from tests.cuda.stand_ins import LIBRARY_NOT_FOUND, Card
from tests.fakes import stacks
from tests.fakes.host import AMAZON, MOORE_THREADS
from tests.support import CPU, ROOT, needs_simulator, run_code
from tests.vendors import contract

# fake: backend, device type, maker, distributed backend, compiler backend
EXPECTED = {
    "cuda": ("cuda", "cuda", "NVIDIA", "nccl", None),
    "rocm": ("rocm", "cuda", "AMD", "nccl", None),
    "metax": ("metax", "cuda", "MetaX", "nccl", None),
    "xpu": ("xpu", "xpu", "Intel", "xccl" if torch.__version__ >= "2.8" else "gloo", None),
    "mps": ("mps", "mps", "Apple", "gloo", None),
    "hpu": ("hpu", "hpu", "Intel", "hccl", "hpu_backend"),
    "tpu_xla": ("tpu", "xla", "Google", "xla", "openxla"),
    "neuron_xla": ("neuron", "xla", "AWS", "xla", "openxla"),
    "musa": ("musa", "musa", "MooreThreads", "mccl", None),
    "neuron": ("neuron", "neuron", "AWS", "neuron", "neuron"),
    "tpu": ("tpu", "tpu", "Google", "tpu_dist", "tpu"),
    "npu": ("npu", "npu", "Huawei", "hccl", None),
    "mlu": ("mlu", "mlu", "Cambricon", "cncl", None),
    "unheard_of": ("acme", "acme", "Unknown", "gloo", None),
}
ON_THE_SIMULATOR = list(EXPECTED)[8:]


def check_vendor(fake, patch):
    calls = getattr(stacks, fake)(patch)
    manager = device_manager
    assert EXPECTED[fake] == (
        manager.backend,
        get_device(0).type,
        manager.gpu_vendor.name,
        manager.distributed_backend,
        manager.compile_options.get("backend"),
    )
    contract.check_answers()
    assert "synchronize" in calls
    assert {"manual_seed", "manual_seed_all"} & set(calls)
    assert ("empty_cache" in calls) == (fake not in ("hpu", "tpu", "tpu_xla", "neuron_xla"))
    assert bool({"mark_step", "sync 0"} & set(calls)) == (fake in ("hpu", "tpu_xla", "neuron_xla"))
    assert (manager.memory(0) is None) == (fake == "tpu")


@pytest.mark.parametrize("fake", [fake for fake in EXPECTED if fake not in ON_THE_SIMULATOR])
def test_contract(fake, monkeypatch):
    if sys.platform == "win32" and fake in ("rocm", "metax"):
        pytest.skip("there is no NCCL on Windows")
    check_vendor(fake, monkeypatch)


@needs_simulator
@pytest.mark.parametrize("fake", ON_THE_SIMULATOR)
@pytest.mark.slow
def test_contract_with_real_tensors(fake):
    output = run_code(f"""
        import pytest
        from tests.vendors import contract
        from tests.vendors import test_vendors
        test_vendors.check_vendor({fake!r}, pytest.MonkeyPatch())
        contract.check_moves()
        print("held")
    """)
    assert output == "held\n"


def test_contract_on_the_simulator(sim):
    contract.check_answers()
    contract.check_moves()
    assert (device_manager.backend, device_manager.gpu_vendor) == ("sim", GPUVendor.Unknown)
    assert device_manager.distributed_backend == "gloo"
    assert device_manager.compile_options == {"backend": "aot_eager"}
    assert device_manager.info(1).supports(torch.float64)
    assert DeviceManager(backend="cpu").to_torch_device(0) == CPU


def test_the_cpu_answers_too():
    manager = device_manager
    assert (manager.backend, manager.distributed_backend) == ("cpu", "gloo")
    assert (manager.gpu_vendor, manager.compile_options) == (GPUVendor.Unknown, {})
    free, total = manager.memory()
    assert 0 < free <= total
    assert manager.synchronize() is manager.empty_cache() is manager.mark_step() is None
    manager.manual_seed(7)
    assert torch.initial_seed() == 7


with (ROOT / "tests/vendors/data/device_names.tsv").open() as table:
    NAMES = [(r["name"], r["build"], r["vendor"]) for r in csv.DictReader(table, delimiter="\t")]
NAMES += [
    ("Quadro K100M", "cuda", "nvidia"),
    ("Metaverse Accelerator", "cuda", "nvidia"),
    ("Z100SM", "hip", "hygon"),
    ("BW200", "hip", "hygon"),
    ("P800 OAM", "cuda", "unknown"),
]


@pytest.mark.parametrize(("name", "build", "maker"), NAMES)
def test_the_maker_follows_from_name_and_build(name, build, maker, monkeypatch):
    if build == "cuda":
        stacks.cuda(monkeypatch, [Card(name)])
    elif build == "hip":
        stacks.rocm(monkeypatch, name)
    else:
        stacks.mps(monkeypatch, name)
    assert device_manager.gpu_vendor.name.lower() == maker.replace("_", "")


@pytest.mark.parametrize(
    ("fake", "build", "maker"),
    [(stacks.cuda, "corex.4.1", GPUVendor.Iluvatar), (stacks.rocm, "das.dtk2404", GPUVendor.Hygon)],
)
def test_a_makers_own_build_of_torch_names_it(fake, build, maker, monkeypatch):
    fake(monkeypatch)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"2.4.1+{build}"))
    assert device_manager.gpu_vendor is maker


def test_zluda_is_amd_under_the_cuda_backend(monkeypatch):
    stacks.cuda(monkeypatch, [Card("AMD Radeon RX 7900 XTX [ZLUDA]")], error=LIBRARY_NOT_FOUND)
    assert (device_manager.gpu_vendor, device_manager.backend) == (GPUVendor.AMD, "cuda")
    assert device_manager.info().arch is device_manager.info().warp_size is None


def test_a_nameless_hygon_card_is_known_by_its_architecture(monkeypatch):
    stacks.rocm(monkeypatch, "", "gfx928")
    assert device_manager.gpu_vendor is GPUVendor.Hygon


@pytest.mark.parametrize("fake", [stacks.cuda, stacks.rocm])
def test_resolving_an_id_calls_nothing_that_breaks_a_fork(fake, monkeypatch):
    calls = fake(monkeypatch)
    assert get_device(0) == get_device() == get_device("cuda") == torch.device("cuda:0")
    assert set(calls) <= {"device_count", "is_initialized"}


def test_a_silent_nvml_does_not_mean_no_device(monkeypatch):
    stacks.cuda(monkeypatch, [Card("Orin")], error=LIBRARY_NOT_FOUND)
    assert get_device(0) == get_device("auto", min_free_memory=1) == torch.device("cuda:0")
    assert device_manager.gpu_vendor is GPUVendor.NVIDIA


def test_no_name_is_remapped_to_another_chip(monkeypatch):
    stacks.cuda(monkeypatch)
    for name in ("rocm:0", "metax", "musa", "xpu"):
        with pytest.raises(DeviceUnavailableError, match="2 cuda devices"):
            get_device(name)


def test_a_named_device_reaches_a_second_backend(monkeypatch):
    stacks.cuda(monkeypatch)
    stacks.xpu(monkeypatch)
    assert (get_device(1), get_device("xpu:1")) == (torch.device("cuda:1"), torch.device("xpu:1"))
    assert DeviceManager(backend="xpu").to_torch_device(0) == torch.device("xpu:0")


def test_xla_on_a_cpu_is_used_only_when_named(monkeypatch):
    calls = stacks.xla(monkeypatch)
    device_manager.manual_seed(3)
    assert (device_manager.backend, calls) == ("cpu", [])
    assert get_device("xla:1") == torch.device("xla:1")
    assert calls == ["manual_seed"] * 2
    device_manager.mark_step()
    assert sorted(calls[2:]) == ["sync 0", "sync 1"]
    assert get_device("xla") == torch.device("xla:0")


@pytest.mark.parametrize("failure", ["raise SystemExit(127)", "import os; os.exit(127)", "1 / 0"])
def test_a_broken_package_hides_no_other_vendor(failure, host, monkeypatch):
    host.install("torch_musa", failure)
    monkeypatch.syspath_prepend(host.site)
    stacks.cuda(monkeypatch)
    assert device_manager.backend == "cuda"
    with pytest.raises(DeviceUnavailableError, match="musa is broken.*(Exit|Error)"):
        get_device("musa")


@pytest.mark.parametrize(
    ("version", "torch_has_xpu", "imported"),
    [
        ("1.13.120+xpu", 0, False),
        ("{}.0", 0, False),
        ("{}.10+xpu", 1, False),
        ("{}.10+xpu", 0, True),
    ],
)
def test_intels_extension_is_imported_only_when_needed_and_safe(
    version, torch_has_xpu, imported, host, monkeypatch
):
    name, release = "intel_extension_for_pytorch", ".".join(torch.__version__.split(".")[:2])
    host.install(
        name, "import torch; torch.xpu.device_count = lambda: 1", version=version.format(release)
    )
    monkeypatch.syspath_prepend(host.site)
    stacks.xpu(monkeypatch, count=torch_has_xpu)
    assert device_manager.backend == ("xpu" if imported or torch_has_xpu else "cpu")
    assert bool(sys.modules.pop(name, None)) == imported


def test_a_device_without_float64_refuses_to_cast_to_it(monkeypatch):
    stacks.xpu(monkeypatch, has_fp64=False)
    assert not device_manager.info().supports(torch.float64)
    with pytest.raises(PlacementError, match="xpu:0 has no float64"):
        to_device([], 0, dtype=torch.float64)


def test_mps_never_copies_asynchronously(monkeypatch):
    stacks.mps(monkeypatch)
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch.Tensor.to:
                return func(*args, **(kwargs or {}))
            seen.append(any(value is True for value in (*args, *(kwargs or {}).values())))
            return args[0]

    batch = {"x": torch.ones(2)}
    with Spy():
        to_device(batch, 0, non_blocking=True)
    assert seen == [False]


@needs_simulator
def test_neuron_narrows_float64_and_moves_traces_by_its_own_call():
    output = run_code("""
        import warnings, pytest, torch
        from placement import to_device
        from tests.fakes import stacks

        class NeuronModule(torch.nn.Linear):
            pass

        calls = stacks.neuron(pytest.MonkeyPatch())
        trace = torch.jit.trace(NeuronModule(2, 2), torch.ones(2))
        model = torch.nn.Sequential(trace, torch.nn.Linear(2, 2).double())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            to_device(model, 1)
            x = to_device(torch.ones(2).double(), 1)
        assert calls[-1] == ("move_trace_to_device", trace, 1)
        weight = model[1].weight
        print(trace.weight.device, weight.device, weight.dtype, x.dtype, len(caught))
    """)
    assert output == "cpu neuron:1 torch.float32 torch.float32 1\n"


class Pretend(Vendor):
    name, device_type, gpu_vendor = "pretend", "cuda", GPUVendor.Iluvatar

    def __init__(self, answer=3):
        self.answer = answer

    def probe(self):
        return self.answer


def test_vendors_replaces_the_list_of_one_manager():
    manager = DeviceManager(vendors=[Pretend("it is away"), Pretend()])
    assert (manager.backend, manager.gpu_vendor) == ("pretend", GPUVendor.Iluvatar)
    assert manager.get_device_str("pretend:2") == "cuda:2"
    assert device_manager.backend == "cpu"
    with pytest.raises(DeviceUnavailableError, match="it is away"):
        DeviceManager(vendors=[Pretend("it is away")]).to_torch_device("pretend")
    with pytest.raises(TypeError, match="instance of a Vendor"):
        DeviceManager(vendors=[Pretend])


def test_plugins_come_first_and_a_broken_one_warns(host, monkeypatch):
    monkeypatch.syspath_prepend(host.site)
    group = "[placement.vendors]\n"
    host.install("bad_plugin", "raise SystemExit('no')", entry_points=f"{group}bad = bad_plugin:V")
    with pytest.warns(PlacementWarning, match="bad_plugin:V did not load: SystemExit: no"):
        assert get_device() == CPU
    host.install("good_plugin", entry_points=f"{group}pretend = tests.vendors.test_vendors:Pretend")
    monkeypatch.syspath_prepend(host.site)
    stacks.cuda(monkeypatch)
    device_manager.refresh()
    assert device_manager.backend == "pretend"


def test_a_program_for_ktransformers_manager_runs(sim):
    assert [(v.name, v.value) for v in GPUVendor][:6] == [
        *[("NVIDIA", 1), ("AMD", 2), ("MooreThreads", 3), ("MetaX", 4), ("Unknown", 6)],
        ("Intel", 7),
    ]
    assert GPUVendor.MUSA is GPUVendor.MooreThreads
    manager = DeviceManager()
    manager.available_devices.append(9)
    assert manager.available_devices == manager.get_all_devices() == [0, 1]
    assert [manager.is_available(index) for index in (-2, -1, 1, 2)] == [False, True, True, False]
    assert [manager.get_device_str(i) for i in (-1, "cpu", 1)] == ["cpu", "cpu", "sim:1"]
    set_device(1)
    tensor = torch.randn(3, 3)
    assert manager.to_torch_device() == manager.move_tensor_to_device(tensor).device == sim[0]
    assert to_device(tensor=tensor, device_id=0).device == get_device(device_id=0) == sim[0]
    assert to_device(to_device(tensor, 0), -1).equal(tensor)


@pytest.mark.parametrize("fake", [stacks.xla, stacks.tpu_xla, stacks.neuron_xla])
def test_a_step_ends_on_an_xla_device_that_was_only_asked_for(fake, monkeypatch):
    calls = fake(monkeypatch)
    get_device("xla:1")
    device_manager.mark_step()
    assert sorted(calls) == ["sync 0", "sync 1"]


@pytest.mark.parametrize("fake", [stacks.xla, stacks.tpu_xla, stacks.neuron_xla])
def test_a_step_still_ends_on_an_xla_device_after_refresh(fake, monkeypatch):
    calls = fake(monkeypatch)
    get_device("xla:1")
    device_manager.refresh()
    device_manager.refresh()
    device_manager.mark_step()
    assert sorted(calls) == ["sync 0", "sync 1"]


def test_xla_that_was_named_is_still_seeded_after_refresh(monkeypatch):
    calls = stacks.xla(monkeypatch)
    get_device("xla:0")
    device_manager.refresh()
    device_manager.manual_seed(3)
    assert "manual_seed" in calls


def test_refresh_leaves_alone_an_xla_that_was_never_used(monkeypatch):
    calls = stacks.xla(monkeypatch)
    get_device()
    device_manager.refresh()
    device_manager.mark_step()
    assert calls == []


@pytest.mark.parametrize(("required", "package"), [("cpu", "torch_musa"), (None, "torch_xla")])
def test_a_backend_that_would_not_be_chosen_earns_no_warning(required, package, host, monkeypatch):
    host.plug_in(MOORE_THREADS if required else AMAZON)
    host.install(package, "raise OSError('broken')")
    monkeypatch.syspath_prepend(host.site)
    for name in [name for name in sys.modules if name.startswith(package)]:
        monkeypatch.delitem(sys.modules, name)
    manager = DeviceManager(backend=required)
    with pytest.raises(DeviceUnavailableError, match="broken"):
        manager.to_torch_device(package.removeprefix("torch_"))
    assert manager.to_torch_device(0) == CPU


def test_the_contract_holds_on_torch_xla_2_4(monkeypatch):
    calls = stacks.tpu_xla_2_4(monkeypatch)
    contract.check_answers()
    assert {"manual_seed", "sync 0", "synchronize"} <= set(calls)


@pytest.mark.parametrize(
    ("version", "bindings", "expected"),
    [("2.7.1", False, "gloo"), ("2.7.1", True, "ccl"), ("2.8.0", True, "xccl")],
)
def test_xccl_exists_only_from_torch_2_8(version, bindings, expected, host, monkeypatch):
    if bindings:
        host.install("oneccl_bindings_for_pytorch")
    monkeypatch.syspath_prepend(host.site)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{version}+xpu"))
    stacks.xpu(monkeypatch)
    assert device_manager.distributed_backend == expected
