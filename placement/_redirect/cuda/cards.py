"""Stand-ins for the functions of `torch.cuda` that choose or describe a device."""

from __future__ import annotations

import uuid
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.cuda import moves
from placement._redirect.devices import cuda_index_of, make_device
from placement._redirect.report import notes
from placement._redirect.target import target
from placement._redirect.tracing import untraced
from placement._stand_ins.graphs.capturing import refuse_a_wait

if TYPE_CHECKING:
    from placement._core.device import Device

__tracebackhide__ = True

_FIELDS = {
    **{name: name for name in ("name", "warp_size", "shared_memory_per_block")},
    "max_threads_per_block": "max_threads_per_block",
    "multi_processor_count": "compute_units",
    "is_integrated": "integrated",
}
# For what the device does not report. A value that a program may divide by is never 0.
_DEFAULT_PROPERTIES: dict[str, Any] = {
    **dict.fromkeys(["is_integrated", "is_multi_gpu_board"], 0),
    **dict.fromkeys(["pci_bus_id", "pci_device_id", "pci_domain_id"], 0),
    **dict.fromkeys(["multi_processor_count", "clock_rate", "memory_clock_rate"], 1),
    **dict.fromkeys(["shared_memory_per_block", "shared_memory_per_block_optin"], 48 * 2**10),
    **dict.fromkeys(["shared_memory_per_multiprocessor", "regs_per_multiprocessor"], 2**16),
    **dict.fromkeys(["max_threads_per_block", "max_threads_per_multi_processor"], 1024),
    **dict.fromkeys(["warp_size", "memory_bus_width"], 32),
    "L2_cache_size": 2**20,
}


class _Properties:
    """A device's properties in compiled code, where Dynamo cannot make a `SimpleNamespace`."""

    def __init__(self, device: Any) -> None:
        self._device = device
        for name, value in _plain_properties(device):
            setattr(self, name, value)

    @property
    def uuid(self) -> Any:
        return torch.compiler.disable(get_device_properties)(self._device).uuid


def card_for(device: Any) -> Device:
    """Return the real `Device` that the `device` argument of a `torch.cuda` function means."""
    return target.device(cuda_index_of(device))


@untraced
def is_available() -> bool:
    """Replace `torch.cuda.is_available`."""
    return target.is_available()


@untraced
def device_count() -> int:
    return target.count()


@untraced
def current_device() -> int:
    """Return the current device's CUDA index, or raise if the program sees no device."""
    init()
    return target.current()


def is_initialized() -> bool:
    """Replace `torch.cuda.is_initialized`: return True once the program has used the device."""
    return target.is_used


def init() -> None:
    """Replace `torch.cuda.init`: raise if the program sees no device.

    A rank that gets its device only from `init_process_group` is not checked before that.
    """
    if not target.rank_awaits_its_group():
        target.device()


def set_device(device: Any) -> None:
    index = cuda_index_of(device)
    if index is not None and index >= 0:
        target.set_device(index)


class device:
    """The stand-in for `torch.cuda.device`, which makes a device current inside a `with` block."""

    def __init__(self, device: Any) -> None:
        self.idx, self.prev_idx = cuda_index_of(device), -1

    def __enter__(self) -> None:
        if not is_dynamo_compiling() and self.idx is not None and self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        if not is_dynamo_compiling():
            set_device(self.prev_idx)


def device_of(obj: torch.Tensor) -> device:
    """Replace `torch.cuda.device_of`: return a context in which the tensor's device is current."""
    return device(moves.get_device(obj))


def synchronize(device: Any = None) -> None:
    """Wait for the device, or raise during a graph capture. Under `torch.compile`, do nothing."""
    if not is_dynamo_compiling():
        refuse_a_wait("torch.cuda.synchronize")
        card_for(device).synchronize()


def empty_cache() -> None:
    if not is_dynamo_compiling() and target.is_used:
        target.backend.empty_cache()


def get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    """Replace `torch.cuda._get_device_index`: return the CUDA index of a `device` argument."""
    index = -1 if allow_cpu and str(device) == "cpu" else cuda_index_of(device)
    return current_device() if index is None else index


def current_accelerator(check_available: bool = False) -> torch.device | None:
    """Return the device that stands for "cuda", or None if asked to check and there is none."""
    return make_device("cuda") if is_available() or not check_available else None


@untraced
def get_device_capability(device: Any = None) -> tuple[int, int]:
    """Return a made-up compute capability: 8.0 if the device has bfloat16, and otherwise 7.0.

    Programs ask in order to choose a dtype, so this is that of NVIDIA's first GPU with the same
    dtypes.
    """
    capability = (8, 0) if _has_bfloat16(device) else (7, 0)
    notes.change(f"the compute capability is made up: {capability}")
    return capability


def _has_bfloat16(device: Any) -> bool:
    """Return True if the device supports bfloat16.

    Every device that awaits a process group does, so none is started just to be asked.
    """
    return target.awaits_a_group() or card_for(device).info().supports(torch.bfloat16)


def get_arch_list() -> list[str]:
    """Replace `torch.cuda.get_arch_list`, with the made-up compute capability."""
    return ["sm_{}{}".format(*get_device_capability())] if is_available() else []


def describe_dtypes(device: Any = None) -> dict[str, Any]:
    """Replace `torch.accelerator.get_device_capability`, which lists the supported dtypes."""
    info = card_for(device).info()
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    return {"supported_dtypes": set(filter(info.supports, dtypes))}


def total_memory(card: Device) -> int:
    """Return the device's memory in bytes, or the host's if the device does not report it."""
    import psutil

    return card.info().total_memory or psutil.virtual_memory().total


def get_device_properties(device: Any = None) -> Any:
    """Replace `torch.cuda.get_device_properties`, making up what the device does not report."""
    if is_dynamo_compiling():
        return _Properties(device)
    properties = dict(_plain_properties(device))
    if not target.rank_awaits_its_group():
        properties["uuid"] = uuid.uuid5(uuid.NAMESPACE_OID, card_for(device).identity())
    return SimpleNamespace(**properties)


@untraced
def _plain_properties(device: Any) -> tuple[tuple[str, Any], ...]:
    """Return the (name, value) of each of a device's properties that is a number or a string."""
    major, minor = get_device_capability(device)
    if target.rank_awaits_its_group():
        import psutil

        notes.change("the device's properties are made up, since its group has not started")
        early = {"name": target.backend.name, "total_memory": psutil.virtual_memory().total}
        return tuple({**_DEFAULT_PROPERTIES, **early, "major": major, "minor": minor}.items())
    card = card_for(device)
    info = card.info()
    facts = {name: getattr(info, field) for name, field in _FIELDS.items()}
    known = {name: fact for name, fact in facts.items() if fact is not None}
    known |= {"major": major, "minor": minor, "total_memory": total_memory(card)}
    return tuple({**_DEFAULT_PROPERTIES, **known, "gcnArchName": card.name}.items())


@untraced
def get_device_name(device: Any = None) -> str:
    return target.backend.name if target.awaits_a_group() else card_for(device).name


@untraced
def is_bf16_supported(including_emulation: bool = True) -> bool:
    return target.is_available() and _has_bfloat16(None)
