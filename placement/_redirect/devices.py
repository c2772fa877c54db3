"""Translates the CUDA devices that the program names into real devices, and back."""

from __future__ import annotations

import copy
import operator
import re
from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.report import notes
from placement._redirect.target import target
from placement._redirect.tracing import untraced

__tracebackhide__ = True

DeviceClass = torch._C.device
HOST = torch.device("cpu")
_made: dict[tuple[int | None, torch.device], torch.device] = {}
_index_by_identity: dict[int, int | None] = {}


def names_cuda(value: Any) -> bool:
    """Return True if the value is a CUDA device: a string, an index or a `torch.device`."""
    if isinstance(value, str):
        return value == "cuda" or (value.startswith("cuda:") and value[5:].isdecimal())
    if isinstance(value, DeviceClass):
        return bool(value.type == "cuda")
    return _is_an_index(value)


def _is_an_index(value: Any) -> bool:
    """Return True if the value is a non-negative integer, and not a bool."""
    return isinstance(value, (int, Integral)) and not isinstance(value, bool) and int(value) >= 0


def cuda_index_of(value: Any) -> int | None:
    """Return the CUDA index that a `device` argument means, or None for the current device.

    Raise a ValueError for a device that the program does not see as CUDA.
    """
    if value is None:
        return None
    if isinstance(value, Integral):
        return int(value)
    if hasattr(value, "idx"):  # a `torch.cuda.device`
        return cuda_index_of(value.idx)
    device = torch.device(target.hardware.as_intended(value)) if isinstance(value, str) else value
    if id(device) in _index_by_identity:
        return _index_by_identity[id(device)]
    if device.type == "cuda":
        return device.index
    if not is_redirected_device(device):
        raise ValueError(f"Expected a cuda device, but got: {value}")
    return target.index_of(device)


def real_device(value: Any) -> Any:
    """Return the real device for a CUDA device, string or index, and any other value unchanged.

    The real device is started and marked as in use. An index that is out of range raises.
    """
    if is_dynamo_compiling():
        value = operator.index(value) if _is_an_index(value) else value  # it may be symbolic
    elif type(value) is str or (type(value) is DeviceClass and id(value) in _index_by_identity):
        cache, key = target.device_cache(), value if type(value) is str else id(value)
        if key in cache:
            return cache[key]
        if (type(value) is not str or names_cuda(value)) and not notes.folder:
            return cache.setdefault(key, _resolve_and_use(value))
    if isinstance(value, str):
        value = target.hardware.as_intended(value)
    return _resolve_and_use(value) if isinstance(value, DeviceClass) or names_cuda(value) else value


@untraced
def _resolve_and_use(value: Any) -> Any:
    """Start and return the real device for a CUDA device, uncached, or return any other value."""
    if id(value) in _index_by_identity or names_cuda(value):
        index = cuda_index_of(value)
        device = target.use(index).torch_device
        notes.change(f"{_cuda_text(index)} is {device}")
        return _device_object_for(index, device)
    if not target.is_used and is_redirected_device(value):
        target.use(target.index_of(value))
    return value


def _device_object_for(index: int | None, device: torch.device) -> torch.device:
    """Return the one `torch.device` object that stands for this CUDA index on a real device.

    The object's identity is what tells the index later.
    """
    if (index, device) not in _made:
        made = _made[index, device] = target.hardware.new_device_object(device)
        _index_by_identity[id(made)] = index
    return _made[index, device]


def keep_indices_in_copies() -> None:
    """Have `deepcopy` and `multiprocessing` keep the CUDA index, or its lack, of a device object.

    Only the object's identity tells `cuda` from `cuda:0` on the CPU, and programs compare them.
    """
    vars(copy)["_deepcopy_dispatch"][DeviceClass] = lambda device, *_: device
    ForkingPickler.register(DeviceClass, _reduce_device)


def _reduce_device(device: torch.device) -> Any:
    """Pickle a device for a child process, by its CUDA name if its real name would lose that."""
    is_ambiguous = device.type == "cpu" and _index_by_identity.get(id(device), 0) is None
    return (_plain_cuda, ()) if is_ambiguous else device.__reduce__()


def _plain_cuda() -> torch.device:
    """Return the device object that stands for `cuda`, with no index."""
    return make_device("cuda")


@untraced
def make_device(*arguments: Any, **options: Any) -> torch.device:
    """Replace `torch.device`, returning the real device where the arguments name a CUDA one.

    A missing device stays a CUDA device, so that, as on CUDA, it is an error only once it is used.
    """
    given = [*arguments, *options.values()]
    if len(given) == 1 and isinstance(given[0], str):
        given = [target.hardware.as_intended(given[0])]
    if len(given) == 1 and isinstance(given[0], DeviceClass):
        return given[0]
    if len(given) == 1 and _is_an_index(given[0]):
        arguments, options = ("cuda", int(given[0])), {}
    elif arguments and isinstance(arguments[0], str):
        arguments = (target.hardware.as_intended(arguments[0]), *arguments[1:])
    device = torch.device(*arguments, **options)
    if device.type != "cuda":
        return target.hardware.as_intended(device)  # type: ignore[no-any-return]
    if device.index is None and target.is_available():
        return _device_object_for(None, torch.device(target.backend.device_type))
    if (device.index or 0) < target.count():
        if target.rank_awaits_its_group():
            return _device_object_for(device.index, torch.device(target.backend.device_type))
        return _device_object_for(device.index, target.device(device.index).torch_device)
    return device


def is_redirected_device(device: torch.device) -> bool:
    """Return True if this real device is one that stands for CUDA."""
    if device.type == "cpu":
        return target.hardware.is_emulated_gpu(device)
    return device.type != "meta" and device.type == target.backend.device_type


def device_of(tensor: torch.Tensor) -> torch.device:
    """Return the tensor's real device, which is `cpu:0` on the emulated GPU."""
    return target.hardware.device_of(tensor)


def is_cuda(tensor: Any) -> bool:
    """Return True if the program should see this tensor or storage as being on CUDA."""
    return as_cuda(device_of(tensor))[0]


@untraced
def real_device_type(name: Any) -> Any:
    """Return the real device type for "cuda" or "cuda:N", and any other value unchanged."""
    is_cuda = isinstance(name, str) and re.fullmatch(r"cuda(:\d+)?", name)
    return target.backend.device_type if is_cuda else name


@untraced
def as_cuda(device: torch.device) -> tuple[bool, int | None]:
    """Return whether the program sees this real device as CUDA, and with which index."""
    return (True, cuda_index_of(device)) if is_redirected_device(device) else (False, None)


def as_cuda_device(value: Any) -> Any:
    """Return the CUDA device that a redirected device stands for, and any other value unchanged."""
    if type(value) is not DeviceClass:
        return value
    is_cuda, index = as_cuda(value)
    return torch.device(_cuda_text(index)) if is_cuda else value


def _cuda_text(index: int | None) -> str:
    """Return "cuda:N" for an index, or "cuda" for None."""
    return "cuda" if index is None else f"cuda:{index}"


def real_default_device(value: Any) -> Any:
    """Return the real device to set as torch's default. Plain "cuda" follows the current device."""
    device = real_device(value)
    is_current = isinstance(device, DeviceClass) and as_cuda(device) == (True, None)
    return make_device("cuda") if is_current else device


def set_default_device(function: Any, device: Any) -> None:
    """Call `torch.set_default_device` with the real device."""
    function(real_default_device(device))


def context_device(value: Any) -> Any:
    """Return the real device for a `with device:` block, and any other value unchanged."""
    return real_default_device(value) if isinstance(value, DeviceClass) else value
