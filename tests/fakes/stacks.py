"""Stand-ins for vendors' stacks. Each takes a `pytest.MonkeyPatch` and returns a log of calls.

A function has the signature that its source gives it, and what the source lacks is lacking here.
Those that rename torch's PrivateUse1 slot sit on the simulator, and need a process of their own.
"""

import ctypes
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pynvml
import pytest
import torch

from placement._select.chooser import global_chooser
from placement.testing import simulate
from tests.cuda import stand_ins
from tests.cuda.stand_ins import GIB, Card


class Calls(list):
    def wrap(self, name, function):
        def logged(*args, **kwargs):
            self.append(name)
            return function(*args, **kwargs)

        return logged

    def install(self, patch, module, **functions):
        for name, function in functions.items():
            patch.setattr(module, name, self.wrap(name, function), raising=False)
        return self


def _package(patch, name, **members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    patch.setitem(sys.modules, name, module)
    return module


def _like_cuda(patch, module, properties, free=None):
    current = []
    if module is torch.cuda and torch.backends.cuda.is_built():
        patch.setattr(torch._C, "_cuda_getDeviceCount", lambda: len(properties))
    return Calls().install(
        patch,
        module,
        device_count=lambda: len(properties),
        is_available=lambda: bool(properties),
        is_initialized=lambda: bool(current),
        current_device=lambda: current[-1] if current else 0,
        set_device=current.append,
        get_device_name=lambda device=None: properties[device or 0].name,
        get_device_properties=lambda device: properties[device],
        mem_get_info=lambda device=None: (free[device] if free else 8 * GIB, 80 * GIB),
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        manual_seed_all=lambda seed: None,
        is_bf16_supported=lambda including_emulation=True: True,
        max_memory_allocated=lambda device=None: GIB,
        reset_peak_memory_stats=lambda device=None: None,
        get_rng_state=lambda device: torch.zeros(16, dtype=torch.uint8),
        set_rng_state=lambda new_state, device: None,
    )


def _properties(name, **more):
    common = {"total_memory": 80 * GIB, "multi_processor_count": 108, "is_integrated": 0}
    return SimpleNamespace(name=name, **{**common, **more})


def nvml(patch, cards, **options):
    """Puts the real pynvml on the stand-in library, which is returned."""
    if sys.platform != "linux":
        pytest.skip("the stand-in for NVML is built for Linux")
    library = ctypes.CDLL(str(stand_ins.nvml_library()))
    patch.setattr(pynvml, "nvmlLib", library)
    patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for name, value in stand_ins.machine(cards, **options).items():
        patch.setenv(name, value)
    return library


def cpu_only(patch):
    """A CPU build of torch and no NVIDIA driver, whatever is really there."""
    for build in ("cuda", "hip", "xpu"):
        patch.setattr(torch.version, build, None, raising=False)
    patch.setattr(torch.xpu, "device_count", lambda: 0)
    if hasattr(torch._C, "_cuda_getDeviceCount"):  # by which torch tells that it is a CUDA build
        patch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0)
    if sys.platform == "linux":
        nvml(patch, [], error=stand_ins.LIBRARY_NOT_FOUND)
    else:
        patch.setattr(pynvml, "_LoadNvmlLibrary", _find_no_library)


def _find_no_library():
    raise pynvml.NVMLError(stand_ins.LIBRARY_NOT_FOUND)


def cuda(patch, cards=None, *, visible=None, built_for="sm_80 sm_90", **nvml_options):
    """pytorch/pytorch: torch/cuda/__init__.py, torch/cuda/memory.py, torch/csrc/cuda/Module.cpp.

    `visible` lists the cards that torch sees, in torch's order. This serves the tests of policy,
    on any build. What torch itself does is tested on the real one, in `tests/cuda/`.
    """
    cards = [Card(), Card()] if cards is None else cards
    patch.setattr(torch.version, "cuda", "12.8")
    patch.setattr(torch, "__version__", type(torch.__version__)(f"{_release()}+cu128"))
    patch.setattr(torch._C, "_cuda_getArchFlags", lambda: built_for, raising=False)
    nvml(patch, cards, **nvml_options)
    properties = [
        _properties(c.name, major=c.capability[0], minor=c.capability[1], uuid=c.uuid[4:])
        for c in (cards if visible is None else visible)
    ]
    return _like_cuda(patch, torch.cuda, properties)


def rocm(patch, name="AMD Instinct MI300X", arch="gfx942", *, free=(GIB, GIB), integrated=()):
    """As `cuda`; a ROCm build sets torch.version.hip and adds `gcnArchName`."""
    patch.setattr(torch.version, "hip", "6.4.43482")
    patch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942", "gfx1100"])
    properties = [
        _properties(name, gcnArchName=f"{arch}:sramecc+:xnack-", is_integrated=index in integrated)
        for index in range(len(free))
    ]
    return _like_cuda(patch, torch.cuda, properties, free)


def metax(patch):
    """MetaX-MACA/mcPytorch: tools/generate_torch_version.py, torch/cuda/__init__.py."""
    patch.setattr(torch.version, "cuda", "11.6")
    patch.setattr(torch, "__version__", type(torch.__version__)(f"{_release()}+metax3.0.0.3"))
    return _like_cuda(patch, torch.cuda, [_properties("MetaX C500", major=8, minor=0)] * 2)


def xpu(patch, *, count=2, has_fp64=True, converts_bfloat16=True):
    """pytorch/pytorch: torch/xpu/__init__.py, and _XpuDeviceProperties in torch/_C/__init__.pyi."""
    patch.setattr(torch.version, "xpu", "20250101", raising=False)
    properties = SimpleNamespace(
        name="Intel(R) Arc(TM) B580 Graphics",
        total_memory=80 * GIB,
        max_compute_units=160,
        sub_group_sizes=[16, 32],
        max_work_group_size=1024,
        has_fp64=has_fp64,
        has_bfloat16_conversions=converts_bfloat16,
    )
    return _like_cuda(patch, torch.xpu, [properties] * count)


def mps(patch, name="Apple M5 Max"):
    """pytorch/pytorch: torch/mps/__init__.py, torch/backends/mps/__init__.py."""
    calls = Calls().install(
        patch,
        torch.backends.mps,
        is_available=lambda: True,
        is_built=lambda: True,
        get_name=lambda: name,
        get_core_count=lambda: 40,
        is_macos_or_newer=lambda major, minor: True,
    )
    return calls.install(
        patch,
        torch.mps,
        synchronize=lambda: None,
        empty_cache=lambda: None,
        manual_seed=lambda seed: None,
        recommended_max_memory=lambda: 48 * GIB,
        current_allocated_memory=lambda: GIB,
        driver_allocated_memory=lambda: GIB,
        get_rng_state=lambda device="mps": torch.zeros(16, dtype=torch.uint8),
        set_rng_state=lambda new_state, device="mps": None,
    )


def xla(patch, runtime="CPU", kind="cpu", count=2):
    """pytorch/xla v2.9.0: torch_xla/torch_xla.py, core/xla_model.py, runtime.py."""
    patch.setenv("PJRT_DEVICE", runtime)
    patch.setattr(global_chooser, "lazy_devices", frozenset())  # a new runtime holds no tensors
    calls, current = Calls(), [0]

    def device(index=None):
        current[0] = current[0] if index is None else index
        return torch.device("xla", current[0])

    _package(patch, "torch_xla.runtime", device_type=lambda: runtime)
    _package(
        patch,
        "torch_xla.core.xla_model",
        get_memory_info=lambda device=None: {"bytes_used": GIB, "bytes_limit": 16 * GIB},
        get_rng_state=lambda device=None: 101,
        set_rng_state=lambda seed, device=None: None,
        xla_device_kind=lambda device=None: kind,
        wait_device_ops=calls.wrap("synchronize", lambda devices=(): None),
    )
    _package(
        patch,
        "torch_xla",
        device=device,
        device_count=lambda: count,
        sync=lambda wait=False, reset_scope=True: calls.append(f"sync {current[0]}"),
        manual_seed=calls.wrap("manual_seed", lambda seed, device=None: None),
    )
    return calls


def tpu_xla_2_4(patch):
    """torch_xla 2.4.0: torch_xla/torch_xla.py, core/xla_model.py."""
    calls = xla(patch, "TPU")
    package, model = sys.modules["torch_xla"], sys.modules["torch_xla.core.xla_model"]
    sync = package.sync
    model.mark_step = lambda wait=False, reset_scope=True: sync(wait)
    model.set_rng_state, model.xla_device_hw = package.manual_seed, lambda device: "TPU"
    package.sync = lambda: model.mark_step()
    del package.manual_seed, model.xla_device_kind
    return calls


def tpu_xla(patch):
    return xla(patch, "TPU", "TPU v5 lite")


def neuron_xla(patch):
    """aws-neuron/aws-neuron-sdk: api-torch-neuronx-trace.rst."""
    calls = xla(patch, "NEURON", "NC_v2")
    _package(patch, "torch_neuronx", move_trace_to_device=_trace_mover(calls))
    return calls


def _trace_mover(calls):
    return lambda trace, device_id: calls.append(("move_trace_to_device", trace, device_id))


def hpu(patch):
    """HabanaAI/gaudi-pytorch-bridge: python_packages/habana_frameworks/torch/hpu/__init__.py."""
    module = ModuleType("hpu")
    patch.setattr(torch, "hpu", module, raising=False)
    calls = _like_cuda(patch, module, [_properties("GAUDI3")] * 2)
    calls.install(patch, module, synchronize=lambda: None, get_device_properties=lambda device: "")
    patch.delattr(module, "empty_cache")
    _package(patch, "habana_frameworks")
    mark_step = calls.wrap("mark_step", lambda device_str="", sync=False: None)
    _package(patch, "habana_frameworks.torch.core", mark_step=mark_step)
    return calls


def _on_simulator(patch, name, package, properties, *, lacks=()):
    simulate(name)
    module, calls = getattr(torch, name), Calls()
    for function in ("synchronize", "empty_cache", "manual_seed_all"):
        calls.install(patch, module, **{function: getattr(module, function)})
    calls.install(
        patch,
        module,
        get_device_name=lambda device=None: properties.name,
        get_device_properties=lambda device: properties,
    )
    for function in lacks:
        patch.delattr(module, function)
    if package:
        _package(patch, package, move_trace_to_device=_trace_mover(calls))
    return calls


def musa(patch):
    """MooreThreads/torch_musa 2.7.1: torch_musa/__init__.py, core/device.py, core/memory.py."""
    patch.setattr(torch.version, "musa", "40100", raising=False)
    return _on_simulator(patch, "musa", "torch_musa", _properties("MTT S4000", major=2, minor=2))


def neuron(patch):
    """aws-neuron/torch-neuronx: torch_neuronx/__init__.py, torch_neuronx/neuron.py."""
    properties = SimpleNamespace(name="NC_v3", total_memory=16 * GIB)
    return _on_simulator(patch, "neuron", "torch_neuronx", properties, lacks=["mem_get_info"])


def neuron_process_group(patch, local_rank, local_world_size):
    """aws-neuron/torch-neuronx: torch_neuronx/csrc/core/NeuronDevice.cpp."""
    set_device = torch.neuron.set_device

    def only_its_own(index):
        if index != local_rank:
            raise ValueError(f"Device index {index} is out of range")
        set_device(index)

    patch.setattr(torch.distributed, "is_initialized", lambda: True)
    patch.setattr(torch.neuron, "device_count", lambda: local_world_size)
    patch.setattr(torch.neuron, "set_device", only_its_own)


def tpu(patch):
    """torch_tpu 0.2.0: _loader.py, _internal/device/_device_module.py, _internal/public_api.py."""
    lacks = ("mem_get_info", "memory_reserved", "memory_allocated", "empty_cache")
    lacks += ("max_memory_allocated", "reset_peak_memory_stats")
    calls = _on_simulator(patch, "tpu", "torch_tpu", _properties("TPU v7"), lacks=lacks)
    synchronize = calls.wrap("synchronize", torch.accelerator.synchronize)
    patch.setattr(torch.accelerator, "synchronize", synchronize)

    def for_torch_only(function):
        def guarded(*args):
            if not sys._getframe(1).f_globals["__name__"].startswith("torch"):
                raise RuntimeError("internal to TorchTPU")
            return function(*args)

        return guarded

    for name in ("is_available", "device_count", "current_device", "set_device", "synchronize"):
        patch.setattr(torch.tpu, name, for_torch_only(getattr(torch.tpu, name)))
    return calls


def npu(patch):
    """torch-npu 2.14.0: torch_npu/npu/__init__.py, utils.py, memory.py, random.py."""
    return _on_simulator(patch, "npu", "torch_npu", _properties("Ascend910B2"))


def mlu(patch):
    """Cambricon/torch_mlu: torch_mlu/mlu/__init__.py, device.py, memory.py, random.py."""
    return _on_simulator(patch, "mlu", "torch_mlu", _properties("MLU370-X4"))


def unheard_of(patch):
    return _on_simulator(patch, "acme", None, _properties("Acme 1"))


def _release():
    return torch.__version__.partition("+")[0]


def rocm_that_cannot_count(patch, failure):
    """pytorch/pytorch: torch/cuda/__init__.py, where amdsmi is "missing" or "blind"."""
    rocm(patch)
    get_properties = torch.cuda.get_device_properties

    def count():
        if failure == "missing":
            raise NameError("name 'amdsmi' is not defined")
        return 0

    def checked(device):
        assert device < count(), "Invalid device id"

    patch.setattr(torch.cuda, "device_count", count)
    patch.setattr(torch.cuda, "get_device_properties", checked)
    patch.setattr(torch.cuda, "get_device_name", checked)
    patch.setattr(torch.cuda, "_get_device_properties", get_properties, raising=False)
    patch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 2, raising=False)
