"""`DataParallel`. torch scatters, copies and gathers only on CUDA, so those parts are ours.

Each device gets its share of the batch and its replica, and they are started in turn.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module

from placement._redirect.cuda import cards, moves
from placement._redirect.devices import index_in, real
from placement._redirect.report import notes
from placement._redirect.target import target

__tracebackhide__ = True


def replace_cudas_parts() -> None:
    def variables(module: str) -> dict[str, Any]:
        return vars(sys.modules[f"torch.nn.parallel.{module}"])

    variables("scatter_gather").update(Scatter=_Scatter, Gather=_Gather)
    variables("replicate")["_broadcast_coalesced_reshape"] = _copies
    variables("data_parallel")["parallel_apply"] = _in_turn


def _on(device: Any, tensor: Tensor, **options: Any) -> Any:
    return moves.to(tensor, tensor.to, "cpu" if device == -1 else device, **options)


class _Scatter:
    @staticmethod
    def apply(devices: Sequence[Any], sizes: Any, dim: int, tensor: Tensor) -> tuple[Tensor, ...]:
        shares = tensor.chunk(len(devices), dim) if tensor.dim() else [tensor] * len(devices)
        return tuple(map(_on, devices, shares))


class _Gather:
    @staticmethod
    def apply(device: Any, dim: int, *tensors: Tensor) -> Tensor:
        there = [_on(device, each) for each in tensors]
        return torch.cat(there, dim) if tensors[0].dim() else torch.stack(there)


def _copies(tensors: Sequence[Tensor], devices: Sequence[Any], detach: bool = False) -> Any:
    """The first device's share the originals' memory, so only its writes to buffers last."""
    views = [each.detach() if detach else each.view_as(each) for each in tensors]
    return [[_on(each, view, copy=n > 0) for view in views] for n, each in enumerate(devices)]


def _in_turn(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
    count, results = len(modules), []
    shares = zip(modules, inputs, kwargs_tup or [{}] * count, devices or range(count), strict=True)
    for module, arguments, options, device in shares:
        with cards.device(device):
            is_several = isinstance(arguments, (list, tuple))
            results.append(module(*(arguments if is_several else [arguments]), **options))
    return results


def apply_in_turn(function: Any, /, *arguments: Any, **options: Any) -> list[Any]:
    return _in_turn(*arguments, **options)


class _SavedAsNone(list[int]):
    """Ids that a pickle leaves out, so that the model also runs under plain Python on the CPU."""

    def __reduce__(self) -> Any:
        return list, ()

    def __deepcopy__(self, memo: object) -> _SavedAsNone:
        return _SavedAsNone(self)


def init_data_parallel(
    init: Any,
    self: Any,
    module: Module,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    Module.__init__(self)
    self.module, self.device_ids, self.dim = module, [], dim
    if not target.is_available():
        return
    ids = [_index(each) for each in device_ids or range(target.count())]
    self.device_ids = ids if target.hardware.has_ids else _SavedAsNone(ids)
    self.output_device = ids[0] if output_device is None else _index(output_device)
    self.src_device_obj, *_ = map(real, ids)
    if len(ids) == 1:
        moves.to(module, module.to, ids[0])
    else:
        notes.change("DataParallel starts its replicas in turn, and not in threads")


def _index(device: Any) -> int:
    index = -1 if str(device) == "cpu" else index_in(device)
    return target.current() if index is None else index


def data_parallel(
    function: Any,
    module: Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    wrapper = DataParallel.__new__(DataParallel)
    init_data_parallel(None, wrapper, module, device_ids, output_device, dim)
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return wrapper(*inputs, **module_kwargs or {})
