"""For the two commands, which import torch only if their program does."""

from __future__ import annotations

import sys


def explain_if_torchs(error: BaseException) -> None:
    """Explain an error that ends a program, without importing torch for one that has not."""
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        from placement._diagnose.explain import add_explanation

        add_explanation(error)
