"""The device and dtype that a tensor is to have."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from placement._errors import warn_once


class Goal(NamedTuple):
    device: torch.device | None  # None for a cast, in which each tensor stays where it is
    dtype: torch.dtype | None = None  # for real floating-point tensors only
    has_float64: bool = True

    def uncast(self) -> Goal:
        return Goal(self.device, None, self.has_float64)

    def sparing(self, thing: object, keeps_dtype: Container[Any]) -> Goal:
        """This goal for `thing`, which is not cast if it is among `keeps_dtype`."""
        return self.uncast() if thing in keeps_dtype else self

    def on(self, device: torch.device | None) -> Goal:
        """The same cast on another device, of which we know nothing more."""
        return self if device == self.device else Goal(device, self.dtype)

    def moves(self, tensor: Tensor) -> bool:
        return self.device is not None and tensor.device != self.device

    def casts(self, tensor: Tensor) -> bool:
        dtype = self.dtype
        return dtype is not None and tensor.dtype is not dtype and tensor.dtype.is_floating_point

    def differs(self, tensor: Tensor) -> bool:
        return self.moves(tensor) or self.casts(tensor)

    def changes(self, tensor: Tensor) -> bool:
        """A tensor's own `to` runs wherever the tensor is: bitsandbytes quantises there."""
        device = self.device  # asked of every weight, so `moves` and `has_own_to` are written out
        if device is not None and (tensor.device != device or type(tensor).to is not Tensor.to):
            return True
        return self.dtype is not None and self.casts(tensor)

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        if self.dtype and self.casts(tensor):
            return self.dtype
        if tensor.dtype is not torch.float64 or self.has_float64:
            return tensor.dtype
        warn_once(
            "float64",
            f"{self.device} has no float64, so float64 tensors become float32 there. "
            "Pass dtype=torch.float32 to say that this is meant.",
        )
        return torch.float32
