"""Records each storage's side: the host (`cpu`) or the emulated GPU (`cpu:0`).

The host's storages are marked. So one that no Python call has made, such as a gradient or the
result of compiled code, is the GPU's, once the program has put anything there.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage
from torch._C import DisableTorchFunction
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Parameter
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from placement._core.storages import keep_whole
from placement._redirect.host.wrappers import parts_of

__tracebackhide__ = True

HOST, GPU = torch.device("cpu"), torch.device("cpu", 0)
HOST_BY_INDEX = torch.device("cpu")  # the program's own `cpu:0`, told from HOST by identity
MARK = "_placement_is_hosts"  # torch never saves a storage's attributes
own_storage = torch._C.TensorBase.untyped_storage


class _EmulatedGpu:
    """Records whether the program has put anything on the emulated GPU."""

    is_in_use = False


class _ThisThread(threading.local):
    """Records whether a thread is inside a call on the host, and counts its results there."""

    is_in_a_host_call = False
    host_results = 0


gpu, this_thread = _EmulatedGpu(), _ThisThread()


def side_named(device: Any) -> torch.device | None:
    """Return GPU for `cpu:0`, HOST for any other `cpu`, and None for any other device or value."""
    if isinstance(device, str):
        is_a_cpu = device == "cpu" or (device.startswith("cpu:") and device[4:].isdecimal())
        return GPU if device == "cpu:0" else HOST if is_a_cpu else None
    if isinstance(device, torch.device) and device.type == "cpu":
        return GPU if device.index == 0 else HOST
    return None


def storage_of(tensor: Any) -> UntypedStorage | None:
    """Return the untyped storage behind a tensor of any layout or subclass, or None."""
    if type(tensor) is Tensor or type(tensor) is Parameter:
        try:
            return own_storage(tensor)
        except RuntimeError:
            pass
    if isinstance(tensor, (UntypedStorage, TypedStorage)):
        return tensor if isinstance(tensor, UntypedStorage) else tensor._untyped_storage
    with DisableTorchFunction():
        # A wrapper is where its parts are, unless it lists none and was itself put on the GPU.
        if parts := parts_of(tensor):
            is_listed = is_traceable_wrapper_subclass(tensor)
            if is_listed or getattr(own_storage(tensor), MARK, True):
                return storage_of(next(iter(parts.values())))
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        try:
            if tensor.layout is not torch.strided and type(tensor) in (Tensor, Parameter):
                tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
            return own_storage(tensor)
        except RuntimeError:  # it has none, as in oneDNN's layout, which no GPU has
            return None


def is_host_storage(storage: UntypedStorage) -> bool:
    """Return True if the storage is on the host, and not on the emulated GPU.

    An unmarked one is marked as the host's if the GPU is still unused. After that it counts as the
    host's only if torch has borrowed its memory, from NumPy, a file or another process.
    """
    mark: bool | None = getattr(storage, MARK, None)
    if mark is None and not gpu.is_in_use:
        setattr(keep_whole(storage), MARK, mark := True)
    return not storage.resizable() if mark is None else mark


def side_of(tensor: Any) -> torch.device:
    """Return where a tensor or storage is: HOST, or GPU for the emulated GPU."""
    storage = storage_of(tensor)
    return HOST if storage is None or is_host_storage(storage) else GPU


def has_a_mark(tensor: Tensor) -> bool:
    """Return True if a tensor was marked as host or emulated GPU, unlike one that C++ computed."""
    return hasattr(storage_of(tensor), MARK)


def any_is_on_gpu(values: Iterable[Any]) -> bool:
    """Return True if any tensor among the possibly nested values is on the emulated GPU."""
    for value in values:
        if isinstance(value, Tensor):
            if side_of(value) is GPU:
                return True
        elif isinstance(value, (list, tuple)) and any_is_on_gpu(value):
            return True
    return False


def mark_side(value: Any, side: torch.device) -> Any:
    """Mark a storage, a tensor or a sequence of them as on the host or the GPU, and return it.

    Once anything is marked as GPU, unmarked memory that torch has allocated counts as the GPU's.
    """
    if side is GPU:
        gpu.is_in_use = True
    if isinstance(value, Tensor):
        this_thread.host_results += side is HOST
        if (storage := storage_of(value)) is not None:
            setattr(keep_whole(storage), MARK, side is HOST)
        if type(value) is FunctionalTensor:  # a traced node has only the tensor inside
            mark_side(torch._from_functional_tensor(value.elem), side)
        elif type(value) is not Tensor:
            mark_side([each for each in parts_of(value).values() if not has_a_mark(each)], side)
    elif isinstance(value, UntypedStorage):
        setattr(keep_whole(value), MARK, side is HOST)
    elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        for each in value:
            mark_side(each, side)
    return value


def mark_new_tensors_as_host(result: Any) -> Any:
    """Mark a result's tensors as on the host, except those that have a side, and return it."""
    for each in tree_leaves(result):
        if isinstance(each, Tensor) and not has_a_mark(each):
            mark_side(each, HOST)
    return result
