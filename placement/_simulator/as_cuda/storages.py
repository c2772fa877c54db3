"""Patches storages and the legacy tensor types, for which torch's C++ bypasses the dispatcher."""

from __future__ import annotations

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import _C, Tensor, UntypedStorage

from placement._core.storages import keep_whole
from placement._simulator import native
from placement._simulator.as_cuda.patching import replace
from placement._simulator.settings import state

_KINDS = ["Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"]
_files: weakref.WeakKeyDictionary[UntypedStorage, str] = weakref.WeakKeyDictionary()


def install() -> None:
    """Patch how CUDA storages are made, resized and shared, and add the legacy tensor types."""
    replace(
        UntypedStorage,
        __new__=staticmethod(_new_storage),
        resize_=_resize,
        _share_cuda_=_share,
        _new_shared_cuda=staticmethod(_open_shared),
        _release_ipc_counter_cuda=staticmethod(_release_shared),
    )
    if not hasattr(_C, "_cudart"):  # a CPU build
        _install_legacy_tensor_types()


def _as_byte_tensor(storage: UntypedStorage) -> Tensor:
    """Return a uint8 tensor that views the whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _new_storage(cls: type, *content: Any, **options: Any) -> Any:
    """Implement `UntypedStorage.__new__`, allocating a CUDA storage on the simulator."""
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(cls, *content, **options)
    (size_or_bytes,) = content or (0,)
    make: Any = torch.empty if isinstance(size_or_bytes, int) else torch.tensor
    with _C._DisableTorchDispatch():
        return make(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage: UntypedStorage, size: int) -> Any:
    """Implement `UntypedStorage.resize_`, resizing a CUDA storage on the simulator."""
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    with _C._DisableTorchDispatch():
        native.call("resize_storage", _as_byte_tensor(storage), size)
    return storage


# A storage that is sent to another process moves into a file, which both then map. Each sending
# makes a link of its own, so the bytes last until they have been received.


def _share(storage: UntypedStorage) -> tuple[Any, ...]:
    """Move a CUDA storage into a shared file, and return the handle that another process opens.

    The tuple has the fields that torch/multiprocessing/reductions.py takes from `_share_cuda_`.
    """
    if storage.device.type != "cuda":
        raise RuntimeError("_share_cuda_: only available on CUDA")
    index, size = storage.device.index, storage.nbytes()
    if not size:
        return index, None, 0, 0, None, 0, None, False
    if storage not in _files or os.path.getsize(_files[storage]) != size:
        descriptor, path = tempfile.mkstemp(prefix="placement-", dir=state.folder)
        os.ftruncate(descriptor, size)
        os.close(descriptor)
        native.call("move_into_file", _as_byte_tensor(storage), path, True)
        _keep_file(storage, path)
    native.call("run_queued", index)
    link = os.path.join(os.path.dirname(_files[storage]), f"placement-{uuid.uuid4().hex}")
    os.link(_files[storage], link)
    return index, link, size, 0, link, 0, None, False


def _open_shared(index: int, link: str, size: int, *_: object) -> UntypedStorage:
    """Return a CUDA storage that maps the file that another process has shared."""
    storage = UntypedStorage(size, device=torch.device("cuda", index))
    native.call("move_into_file", _as_byte_tensor(storage), link, False)
    _keep_file(storage, link)
    return storage


def _keep_file(storage: UntypedStorage, path: str) -> None:
    """Record the file behind a shared storage, and delete that file when the storage is freed."""
    _files[keep_whole(storage)] = path
    weakref.finalize(storage, _release_shared, path)


def _release_shared(path: str, *_: object) -> None:
    """Delete one link to a shared storage's file, if it still exists."""
    with suppress(FileNotFoundError):
        os.unlink(path)


class _TensorType(type):
    """The metaclass of `torch.cuda.FloatTensor` and the other legacy tensor types."""

    on_cpu: Any

    def __call__(cls, *content: Any, device: Any = "cuda") -> Any:
        """Make a CUDA tensor of this type's dtype, from sizes or data."""
        return torch.empty(0, dtype=cls.on_cpu.dtype, device=device).new(*content)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.type() == cls.__name__


def _install_legacy_tensor_types() -> None:
    """Define `torch.cuda.FloatTensor` and the like, and allow them as the default tensor type."""
    for kind in _KINDS:
        on_cpu, name = getattr(torch, f"{kind}Tensor"), f"torch.cuda.{kind}Tensor"
        facts = {
            "dtype": on_cpu.dtype,
            "layout": torch.strided,
            "is_cuda": True,
            "is_sparse": False,
        }
        # `Tensor.type` reads a class's whole name.
        replace(torch.cuda, **{f"{kind}Tensor": _TensorType(name, (), facts | {"on_cpu": on_cpu})})
    set_default_type, set_default_device = _C._set_default_tensor_type, torch.set_default_device
    is_default = False

    def new_tensor(cls: type, *content: Any, **options: Any) -> Any:
        """Implement `torch.Tensor(...)`, which follows the default type, not the device."""
        if is_default and cls is Tensor and not any(isinstance(c, Tensor) for c in content):
            return torch.empty(0, **options).new(*content)
        return _C.TensorBase.__new__(cls, *content, **options)

    def set_default(chosen: Any) -> None:
        """Set the default tensor type. A CUDA type makes CUDA the default device too."""
        nonlocal is_default
        was_default, is_default = is_default, isinstance(chosen, _TensorType)
        set_default_type(chosen.on_cpu if is_default else chosen)
        if is_default or was_default:
            set_default_device("cuda" if is_default else None)
            # First, since torch/_dynamo/polyfills/tensor.py needs torch's own `Tensor.__new__`.
            import_module("torch._dynamo")
            replace(Tensor, __new__=staticmethod(new_tensor))

    replace(_C, _set_default_tensor_type=set_default)
