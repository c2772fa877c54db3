"""Keeps a tensor's side (host or emulated GPU) through DLPack, whose capsules all say `cpu`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import dlpack

from placement._redirect.host.sides import GPU, mark_side, side_of
from placement._redirect.patches import patch

__tracebackhide__ = True

_exported: dict[range, StorageWeakRef] = {}  # the emulated GPU's storages, by their addresses


def start() -> None:
    """Patch DLPack's functions, so that memory from the emulated GPU comes back as the GPU's."""
    for name, ours in (("to_dlpack", export), ("from_dlpack", _import)):
        patch(dlpack, name, ours)
        setattr(torch, name, getattr(dlpack, name))


def export(convert: Any, /, *arguments: Any, **options: Any) -> Any:
    """Make a tensor's capsule, and remember its memory if that is the emulated GPU's."""
    capsule, tensor = convert(*arguments, **options), [*arguments, *options.values()][0]
    if not is_dynamo_compiling() and side_of(tensor) is GPU:
        for addresses, each in list(_exported.items()):
            if each.expired():
                _exported.pop(addresses, None)
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        _exported[range(start, start + storage.nbytes())] = StorageWeakRef(storage)
    return capsule


def _import(convert: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call `from_dlpack`. The memory stays on its side, the host or the emulated GPU."""
    made, source = convert(*arguments, **options), [*arguments, *options.values()][0]
    if is_dynamo_compiling() or not made.is_cpu or options.get("device") is not None:
        return made
    if isinstance(source, Tensor):
        return mark_side(made, side_of(source))
    owners = (each for addresses, each in list(_exported.items()) if made.data_ptr() in addresses)
    return made if all(each.expired() for each in owners) else mark_side(made, GPU)
