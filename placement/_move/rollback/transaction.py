"""One or more moves that succeed or fail as one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from placement._device import Device
from placement._move.overrides import calls
from placement._move.rollback import interrupts
from placement._move.rollback.failure import release_frames
from placement._move.rollback.undo import Undo
from placement._move.transfer.copier import Copier
from placement._move.transfer.host_spill import Parking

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
        self._undos: list[Undo] = []
        self._copiers: dict[object, Copier] = {}
        self._parking = Parking(self._undos)

    def copier(
        self,
        target: Device,
        dtype: torch.dtype | None,
        non_blocking: bool = False,
        *,
        cast_only: bool = False,
    ) -> Copier:
        """Moves with the same options share one, so that a shared tensor is copied once."""
        key = target, dtype, cast_only
        if key not in self._copiers:
            self._copiers[key] = Copier(target, dtype, non_blocking, cast_only, self._parking)
        return self._copiers[key]

    def new_undo(self) -> Undo:
        self._undos.append(Undo())
        return self._undos[-1]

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
        while self._undos:
            with suppress(KeyboardInterrupt):  # from a debugger, say, rather than a signal
                self._restore()
                self._undos.clear()

    def _restore(self) -> None:
        for undo in reversed(self._undos):
            undo.restore()
        if self._parking.return_all():  # there is room for them only now
            self._restore()
