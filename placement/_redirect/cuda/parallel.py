"""`DistributedDataParallel` and `DataParallel`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from placement._errors import warn_once
from placement._redirect.cuda import moves
from placement._redirect.devices import real
from placement._redirect.host import sides
from placement._redirect.target import target

__tracebackhide__ = True


def init_distributed(
    init: Any,
    self: DistributedDataParallel,
    module: Module,
    device_ids: Any = None,
    output_device: Any = None,
    *arguments: Any,
    **options: Any,
) -> None:
    devices = [real(each) for each in device_ids or ()]
    if devices and not target.hardware.has_ids:
        init(self, module, None, None, *arguments, **options)
        self.register_forward_pre_hook(_MoveInputs(), with_kwargs=True)
        return
    init(self, module, devices or None, real(output_device), *arguments, **options)
    if devices and not moves.has_streams():
        self.use_side_stream_for_tensor_copies = False


def init_data_parallel(
    init: Any,
    self: Any,
    module: Module,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    """torch can scatter and gather only on CUDA. With no ids, it just calls the module."""
    Module.__init__(self)
    self.module, self.device_ids, self.dim = module, [], dim
    if target.is_available():
        devices = _one_of(device_ids)
        if len(devices) == 1:
            moves.to(module, module.to, devices[0])
        self.register_forward_pre_hook(_MoveInputs(), with_kwargs=True)


def data_parallel(
    function: Any,
    module: Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    arguments, options = _moved((inputs, module_kwargs or {}), _one_of(device_ids)[0])
    return module(*arguments, **options)


def _one_of(device_ids: Any) -> list[torch.device]:
    devices = [real(each) for each in device_ids or range(target.count())]
    if len(devices) > 1:
        warn_once(
            "DataParallel",
            f"DataParallel was given {len(devices)} devices, but outside CUDA it runs the whole "
            "batch on the first. To use them all, change to DistributedDataParallel.",
        )
    return devices


def _moved(inputs: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: moves.to(tensor, tensor.to, device), inputs)


class _MoveInputs:
    """What `device_ids` does besides."""

    def __call__(self, wrapper: Module, arguments: Any, options: Any) -> Any:
        weight = next(wrapper.parameters(), None)
        is_there = weight is not None and sides.is_cuda(weight)
        if weight is not None and not is_there:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {real('cuda')} "
                f"(device_ids[0]) but found one of them on device: {weight.device}"
            )
        return _moved(
            (arguments, options), real("cuda") if weight is None else sides.device_of(weight)
        )

    def __deepcopy__(self, memo: object) -> _MoveInputs:
        return self

    def __reduce__(self) -> Any:
        """As a hook that does nothing, so that a saved model loads where we are not installed."""
        return getattr, (nullcontext(), "__exit__")
