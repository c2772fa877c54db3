"""A device that is a tensor subclass on `meta` and a mode, as google/torchax: torchax/tensor.py."""

import torch
from torch.overrides import TorchFunctionMode


class Wrapper(torch.Tensor):
    """It can be moved, and cannot compute."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # noqa: SLF001

    def __new__(cls, values):
        make = torch.Tensor._make_wrapper_subclass  # noqa: SLF001
        return make(cls, values.shape, dtype=values.dtype, device="meta")

    def __init__(self, values):
        self.payload = values

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)

    device = property(lambda self: torch.device("sim:0"))
    dtype = property(lambda self: self.payload.dtype)

    @property
    def data(self):
        return self

    @data.setter
    def data(self, other):
        self.payload = other.payload

    def detach(self):
        return Wrapper(self.payload)

    def tolist(self):
        return self.payload.tolist()


class WrappingMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cpu:
            func, args = torch.Tensor.to, (args[0], "cpu")
        if func is not torch.Tensor.to:
            return func(*args, **(kwargs or {}))
        tensor, (device, dtype, *_) = args[0], torch._C._nn._parse_to(*args[1:], **(kwargs or {}))
        values = tensor.payload if isinstance(tensor, Wrapper) else tensor.detach()
        values = values.to(dtype or values.dtype, copy=True)
        return values if (device or tensor.device).type == "cpu" else Wrapper(values)
