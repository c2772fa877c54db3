"""Makes the copies of a move. Where it is safe even a blocking upload is only queued."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from placement._core.torch_facts import is_out_of_memory
from placement._move.goal import Goal
from placement._move.rollback import interrupts
from placement._move.rollback.failure import blame
from placement._move.transfer import packing
from placement._walk.identity import IdentityDict

if TYPE_CHECKING:
    from placement._core.device import Device
    from placement._move.transfer.host_spill import HostSpill


def _is_being_transformed() -> bool:
    """Then neither a wait nor a packed buffer would be part of what is recorded."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    )


class Copier:
    """Call `wait` at the end."""

    def __init__(self, target: Device, non_blocking: bool, spill: HostSpill | None = None) -> None:
        self.target = target
        # Never true for the CPU, where it would hand out data that hasn't arrived.
        self.non_blocking = bool(non_blocking) and target.async_is_safe
        self._queues = target.queues_uploads and not non_blocking and not _is_being_transformed()
        self._streams: list[Any] = []  # on which such uploads are under way
        self._spill = spill
        self._shared: dict[Goal, IdentityDict[Tensor, Tensor]] = {}

    def shared_copy(self, tensor: Tensor, goal: Goal) -> Tensor:
        """The same one for all who ask, or the tensor itself if it is at the goal."""
        if not goal.changes(tensor):
            return tensor
        copies = self._copies_for(goal)
        if tensor not in copies:
            copies[tensor] = self.new_data(tensor, goal)
        return copies[tensor]

    def shared_copies(self, wanted: list[tuple[Tensor, Goal]], goal: Goal) -> list[Tensor]:
        """`shared_copy` for many that need one, each to `goal` with or without its cast."""
        tables = self._copies_for(goal), self._copies_for(goal.uncast())
        uncast = {id(tensor) for tensor, its in wanted if its.dtype is None}
        new = {id(t): t for t, its in wanted if t not in tables[not its.dtype]}
        for key, copy in self.copy_all(new, goal, uncast).items():
            tables[key in uncast][new[key]] = copy
        return [tables[not its.dtype][tensor] for tensor, its in wanted]

    def forget(self, tensor: Tensor) -> None:
        """It may have changed since its shared copy was made."""
        for copies in self._shared.values():
            if tensor in copies:
                del copies[tensor]

    def all_shared(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for copies in self._shared.values() for pair in copies.items()]

    def _copies_for(self, goal: Goal) -> IdentityDict[Tensor, Tensor]:
        if goal not in self._shared:
            self._shared[goal] = IdentityDict()
        return self._shared[goal]

    def copy_all(
        self, tensors: dict[int, Tensor], goal: Goal, uncast: Container[int]
    ) -> dict[int, Tensor]:
        """Copy tensors that all need it, packed where that pays. Those in `uncast` only move.

        This is a batch's hot loop, so all goes by bare ids. The caller holds the tensors alive.
        """
        target, device, copies = self.target, goal.device, {}
        is_for_target = device == target.torch_device
        queues, late = is_for_target and self._queues, is_for_target and self.non_blocking
        goals, keeps_dtype = (goal, goal.uncast()), goal.dtype is None and goal.has_float64

        def dtype_for(tensor: Tensor) -> torch.dtype:
            return goals[id(tensor) in uncast].dtype_for(tensor)

        if queues and any(tensor.is_cpu for tensor in tensors.values()):
            self.note_stream()
        may_pack = is_for_target and (target.packs or target.is_host)
        if may_pack and len(tensors) >= packing.MIN_TENSORS and not _is_being_transformed():
            copies = packing.copy_packed(
                [*tensors.values()], target, None if keeps_dtype else dtype_for
            )
        for key, tensor in tensors.items() if len(copies) < len(tensors) else ():
            if key in copies:
                continue
            if not (keeps_dtype and type(tensor) is Tensor):
                copies[key] = self.new_data(tensor, goals[key in uncast])
                continue
            interrupts.take()
            try:  # of the ways to write this call, torch parses this one fastest
                copies[key] = tensor.to(device, None, late or (queues and tensor.is_cpu))
            except BaseException as error:
                blame(error, tensor)
                raise
        return copies

    def new_data(self, tensor: Tensor, goal: Goal, *, becomes_its_data: bool = False) -> Tensor:
        """A copy for this caller alone. Say if it is sure to become the data of `tensor`."""
        interrupts.take()
        try:
            copy = self._converted(tensor, goal, becomes_its_data)
        except BaseException as error:
            blame(error, tensor)
            raise
        if type(copy) is type(tensor) is not Tensor:  # `to` drops a subclass's attributes
            self._copies_for(goal)[tensor] = copy  # first, in case one leads back to it
            for name in vars(tensor).keys() - vars(copy).keys():
                value = vars(tensor)[name]
                is_tensor = isinstance(value, Tensor)
                vars(copy)[name] = self.shared_copy(value, goal) if is_tensor else value
        return copy

    def _converted(self, tensor: Tensor, goal: Goal, becomes_its_data: bool) -> Tensor:
        device, options = goal.device or tensor.device, self._options(tensor, goal)
        spill = None if device.type == "cpu" else self._spill
        while True:
            try:
                copy: Tensor = tensor.to(device, **options)
                break
            except RuntimeError as error:
                may_spill = is_out_of_memory(error) and not self.target.is_integrated()
                if not (may_spill and spill and spill.make_room()):
                    raise
        if spill and "dtype" in options and copy is not tensor and tensor.device == device:
            spill.offer(tensor, copy if becomes_its_data else None)
        return copy

    def _options(self, tensor: Tensor, goal: Goal) -> dict[str, Any]:
        """A subclass may have a `to` of its own, so it gets no argument that it doesn't need."""
        options: dict[str, Any] = {}
        if goal.device == self.target.torch_device:
            is_queued = self._queues and type(tensor) in (Tensor, Parameter) and tensor.is_cpu
            if is_queued and not self._streams:
                self.note_stream()
            if self.non_blocking or is_queued:
                options["non_blocking"] = True
        if (dtype := goal.dtype_for(tensor)) is not tensor.dtype:
            options["dtype"] = dtype
        return options

    def note_stream(self) -> None:
        """Say that uploads are being queued on the current stream."""
        if self._queues and (stream := self.target.current_stream()) not in self._streams:
            self._streams.append(stream)

    def wait(self) -> None:
        while self._streams:
            with self.target.as_current():
                self._streams.pop().synchronize()

    def release(self) -> None:
        """After a failure: free the copies."""
        with suppress(RuntimeError):  # the first error is the one to report
            self.wait()
        self._shared.clear()
