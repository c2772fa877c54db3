"""The middle step of a move: copy each tensor once."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from placement._errors import PlacementError, warn_once
from placement._move.rollback import interrupts
from placement._move.transfer import packing
from placement._render import quoted
from placement._torch import has_own_to, is_out_of_memory

if TYPE_CHECKING:
    from placement._device import Device
    from placement._move.transfer.host_spill import Parking
    from placement._walk.graph import Graph


def check_dtype(dtype: object, target: Device | None = None) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype= takes a torch dtype such as torch.bfloat16, not {quoted(dtype)}.")
    if not dtype.is_floating_point:
        raise ValueError(
            f"dtype={dtype} is not a real floating-point type, and dtype= casts only those. "
            "Call Tensor.to on the tensors that should change kind."
        )
    if dtype is torch.float64 and target and not target.has_float64:
        raise PlacementError(
            f"dtype=torch.float64 was asked for, but {target.torch_device} has no float64. "
            "Use torch.float32, or keep this on the CPU."
        )


def _is_being_transformed() -> bool:
    """Then neither a wait nor a packed buffer would be part of what is recorded."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    )


class Trail:
    """The tensors that a move may have read, and those that it may have made."""

    def __init__(self) -> None:
        self.sources: list[Tensor] = []
        self.results: list[Tensor] = []

    def add(self, sources: Iterable[Tensor], results: Iterable[Tensor]) -> None:
        self.sources += sources
        self.results += results


class Copier:
    """Copies tensors to a target. With `cast_only`, each stays on its own device.

    Where it is safe, even a blocking upload is only queued, so call `wait` at the end.
    """

    def __init__(
        self,
        target: Device,
        dtype: torch.dtype | None,
        non_blocking: bool,
        cast_only: bool = False,
        parking: Parking | None = None,
    ) -> None:
        self.target, self.dtype = target, dtype
        self.device = None if cast_only else target.torch_device
        # Never true for the CPU, where it would hand out data that hasn't arrived.
        self.non_blocking = bool(non_blocking) and target.async_is_safe
        may_queue = target.async_is_safe and not (non_blocking or cast_only)
        self._queues = may_queue and not _is_being_transformed()
        self._streams: list[Any] = []  # on which such uploads are under way
        self.never_cast: set[int] = set()  # tensors, and what holds them
        self.copies: dict[int, Tensor] = {}
        self.current: object = None  # what an error would be about
        self._parking = parking
        self._sources: list[object] = []  # alive, so that their ids are not used again

    def keep_alive(self, things: Iterable[object]) -> None:
        self._sources += things

    def sources(self) -> list[Tensor]:
        return [source for source in self._sources if isinstance(source, Tensor)]

    def note_stream(self) -> None:
        """Say that uploads are being queued on the current stream."""
        if self._queues and (stream := self.target.current_stream()) not in self._streams:
            self._streams.append(stream)

    def wait(self) -> None:
        while self._streams:
            with self.target.as_current():
                self._streams.pop().synchronize()

    def release(self) -> None:
        """After a failure: free the copies, and the walks that may have met them."""
        with suppress(RuntimeError):  # the first error is the one to report
            self.wait()
        self.copies.clear()
        self._sources.clear()

    def own(self, walk: Graph) -> None:
        """Call it on a fresh walk, before anything else refers to what is in it."""
        if self.dtype:
            self._sources.append(walk)
            if self._parking and walk.in_place and not self.target.is_host:
                self._parking.allow(walk)

    def takes_elsewhere(self, tensor: Tensor) -> bool:
        return self.device is not None and tensor.device != self.device

    def casts(self, tensor: Tensor) -> bool:
        dtype = tensor.dtype
        is_other = self.dtype is not None and dtype is not self.dtype
        return is_other and dtype.is_floating_point and id(tensor) not in self.never_cast

    def differs(self, tensor: Tensor) -> bool:
        return self.takes_elsewhere(tensor) or self.casts(tensor)

    def changes(self, tensor: Tensor) -> bool:
        """A tensor's own `to` runs wherever the tensor is: bitsandbytes quantises there."""
        device = self.device
        if device is not None and (tensor.device != device or has_own_to(tensor)):
            return True
        return self.dtype is not None and self.casts(tensor)

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if self.dtype and self.casts(tensor) else self.supported(tensor.dtype)

    def supported(self, dtype: torch.dtype) -> torch.dtype:
        if dtype is not torch.float64 or self.target.has_float64:
            return dtype
        warn_once(
            "float64",
            f"{self.target.torch_device} has no float64, so float64 tensors become float32 there. "
            "Pass dtype=torch.float32 to say that this is meant.",
        )
        return torch.float32

    def copy(self, tensor: Tensor) -> Tensor:
        """The tensor on the target: itself, its earlier copy, or a new one."""
        if not self.changes(tensor):
            return tensor
        if id(tensor) not in self.copies:
            interrupts.take()
            self._sources.append(tensor)
            outer, self.current = self.current, tensor
            self.copies[id(tensor)] = self._copy_alone(tensor)
            self.current = outer
        return self.copies[id(tensor)]

    def copy_all(self, tensors: dict[int, Tensor]) -> None:
        """Copy tensors that all need it. The caller keeps them alive."""
        copies, target, device, queues = self.copies, self.target, self.device, self._queues
        if queues and any(tensor.is_cpu for tensor in tensors.values()):
            self.note_stream()
        if len(tensors) >= packing.MIN_TENSORS and device and (target.packs or target.is_host):
            self._pack([tensor for key, tensor in tensors.items() if key not in copies])
            if copies.keys() >= tensors.keys():
                return
        keeps_dtype, late = self.dtype is None and target.has_float64, self.non_blocking
        for key, tensor in tensors.items():
            if key not in copies:
                interrupts.take()
                self.current = tensor
                if keeps_dtype and type(tensor) is Tensor:
                    # Of the ways to write this call, torch parses this one fastest.
                    copies[key] = tensor.to(device, None, late or (queues and tensor.is_cpu))
                else:
                    copies[key] = self._copy_alone(tensor)
        self.current = None

    def _pack(self, tensors: list[Tensor]) -> None:
        if not _is_being_transformed():
            dtype_for = self.dtype_for if self.dtype or not self.target.has_float64 else None
            self.copies.update(packing.copy_packed(tensors, self.target, dtype_for))

    def _copy_alone(self, tensor: Tensor) -> Tensor:
        # A subclass may have a `to` of its own, so it gets no argument that it doesn't need.
        is_queued = self._queues and type(tensor) in (Tensor, Parameter) and tensor.is_cpu
        if is_queued and not self._streams:
            self.note_stream()
        options: dict[str, Any] = {"non_blocking": True} if self.non_blocking or is_queued else {}
        if (dtype := self.dtype_for(tensor)) is not tensor.dtype:
            options["dtype"] = dtype
        moved = self._converted(tensor, options)
        if id(tensor) in self.never_cast:
            self.never_cast.add(id(moved))
            self._sources.append(moved)
        if type(moved) is type(tensor) is not Tensor:
            self.copies[id(tensor)] = moved  # first, in case an attribute leads back to it
            for name in vars(tensor).keys() - vars(moved).keys():
                value = vars(tensor)[name]
                vars(moved)[name] = self.copy(value) if isinstance(value, Tensor) else value
        return moved

    def _converted(self, tensor: Tensor, options: dict[str, Any]) -> Tensor:
        device = self.device or tensor.device
        parking = None if device.type == "cpu" else self._parking
        while True:
            try:
                moved: Tensor = tensor.to(device, **options)
                break
            except RuntimeError as error:
                can_park = parking and is_out_of_memory(error) and not self.target.is_integrated()
                if not (can_park and parking and parking.make_room()):
                    raise
        is_superseded = "dtype" in options and moved is not tensor and tensor.device == device
        if parking and is_superseded:
            parking.offer(tensor)
        return moved
