"""`%load_ext placement`: explains every device mismatch in a notebook."""

from __future__ import annotations

from typing import Any

from placement._diagnose.explain import add_explanation

_PREVIOUS = "_placement_previous_handler"


def load_ipython_extension(shell: Any) -> None:
    if hasattr(shell, _PREVIOUS):
        return
    # IPython has room for one handler, so ours passes errors on to the one before it.
    handled_before, previous = shell.custom_exceptions, getattr(shell, "CustomTB", None)
    setattr(shell, _PREVIOUS, (handled_before, previous))

    def handler(shell: Any, kind: Any, error: Any, traceback: Any, tb_offset: Any = None) -> Any:
        add_explanation(error)
        if previous and isinstance(error, handled_before):
            return previous(kind, error, traceback, tb_offset=tb_offset)
        return shell.showtraceback((kind, error, traceback), tb_offset=tb_offset)

    shell.set_custom_exc((RuntimeError, *handled_before), handler)


def unload_ipython_extension(shell: Any) -> None:
    if hasattr(shell, _PREVIOUS):
        shell.custom_exceptions, shell.CustomTB = getattr(shell, _PREVIOUS)
        delattr(shell, _PREVIOUS)
