"""The backend that the user requires. Imports no torch, so that the doctor can ask too."""

from __future__ import annotations

import os


def required_backend(given: str | None = None) -> str:
    """`given`, or else `PLACEMENT_BACKEND`, in lower case. Empty where any backend will do."""
    return (given or os.environ.get("PLACEMENT_BACKEND", "")).strip().lower()
