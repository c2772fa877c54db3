"""One or more rounds of a move that succeed or fail as one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from placement._core.device import Device
from placement._move.overrides import calls
from placement._move.rollback import interrupts
from placement._move.rollback.failure import release_frames
from placement._move.rollback.undo import Undo
from placement._move.transfer.copier import Copier
from placement._move.transfer.host_spill import HostSpill

_T = TypeVar("_T")


def transact(work: Callable[[Transaction], _T]) -> _T:
    """If `work` fails, every module and optimizer that it changed is put back."""
    try:
        return interrupts.guarded(lambda: Transaction().run(work))
    except BaseException as error:
        release_frames(error)
        raise


class Transaction:
    def __init__(self) -> None:
        self.undo = Undo()
        self.spill = HostSpill(self.undo.old_data)
        self._copiers: dict[Device, Copier] = {}

    def copier(self, target: Device, non_blocking: bool) -> Copier:
        """All rounds with one target share it, so that a shared tensor is copied once."""
        if target not in self._copiers:
            self._copiers[target] = Copier(target, non_blocking, self.spill)
        return self._copiers[target]

    def run(self, work: Callable[[Transaction], _T]) -> _T:
        had_grad = torch.is_grad_enabled()
        modes = torch.overrides._get_current_function_mode_stack()
        try:
            result = work(self)
            for copier in self._copiers.values():
                copier.wait()
            interrupts.take()  # the last chance to leave everything as it was
        except BaseException as error:
            release_frames(error)  # what they refer to could keep a parameter from being swapped
            # A debugger can cut any `with` or `finally` short.
            torch.set_grad_enabled(had_grad)
            calls.set_function_modes(modes)
            self._roll_back()
            raise
        return result

    def _roll_back(self) -> None:
        for copier in self._copiers.values():
            copier.release()
        while True:
            with suppress(KeyboardInterrupt):  # from a debugger, say, rather than a signal
                self.undo.restore()
                if not self.spill.bring_back():  # there is room for that only now
                    return
