"""Tracks the side of storages that the program makes or moves, which no function mode sees."""

from __future__ import annotations

from typing import Any

from torch import UntypedStorage

from placement._redirect.host.sides import GPU, HOST, mark_side, side_named, side_of
from placement._redirect.patches import patch, patch_static

__tracebackhide__ = True


def start() -> None:
    """Patch `UntypedStorage`, so that new storages are marked as host or emulated GPU."""
    patch(UntypedStorage, "__init__", _init_storage)
    patch(UntypedStorage, "clone", _clone)
    patch(UntypedStorage, "__getitem__", _index)
    patch(UntypedStorage, "cpu", _to_the_host)
    patch_static(UntypedStorage, "from_buffer", _from_buffer)


def _from_buffer(make: Any, /, *arguments: Any, **options: Any) -> Any:
    """Make a storage from a buffer, and mark it as on the host."""
    return mark_side(make(*arguments, **options), HOST)


def _init_storage(
    init: Any, storage: UntypedStorage, *_: Any, device: Any = None, **__: Any
) -> None:
    """Mark a new storage as on the emulated GPU if `device` says so, and otherwise on the host."""
    mark_side(storage, side_named(device) or HOST)


def _clone(clone: Any, storage: UntypedStorage) -> Any:
    """Clone a storage, keeping it on the same side (host or emulated GPU)."""
    if storage.device != HOST:
        return clone(storage)
    return mark_side(UntypedStorage(storage.nbytes()), side_of(storage)).copy_(storage)


def _index(index: Any, storage: UntypedStorage, /, *arguments: Any) -> Any:
    """Index a storage, keeping a slice on the same side (host or emulated GPU)."""
    return mark_side(index(storage, *arguments), side_of(storage))


def _to_the_host(cpu: Any, storage: UntypedStorage) -> Any:
    """Call a storage's `cpu` method, copying if the storage is on the emulated GPU."""
    moved = cpu(storage)
    return mark_side(moved.clone(), HOST) if side_of(moved) is GPU else moved
