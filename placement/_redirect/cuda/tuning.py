"""Stand-ins for the settings in `torch.backends.cuda` that need NVIDIA's libraries to be there."""

from __future__ import annotations

from typing import Any

from placement._redirect.report import notes

__tracebackhide__ = True


class _PlanCache:
    """Replaces `cufft_plan_cache` with one that is always empty, and the same for every device."""

    size = 0
    max_size = 4096  # CUDA's default

    def __getitem__(self, device: object) -> _PlanCache:
        return self

    def clear(self) -> None:
        """Do nothing, since no plan is ever cached."""


plan_cache = _PlanCache()


def workspace_size(function: Any, size: int | None = None, backend: object = None) -> int:
    """Replace a function that reads or sets the size of cuBLAS's workspace, which is never used."""
    notes.change(f"torch.backends.cuda.{function.__name__} is made up")
    return size or 0
