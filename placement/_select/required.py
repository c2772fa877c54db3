"""What is known of backends with no torch, so that the doctor and the commands can ask too."""

from __future__ import annotations

import os
from typing import Any


def required_backend(given: str | None = None) -> str:
    """`given`, or else `PLACEMENT_BACKEND`, in lower case. Empty where any backend will do."""
    return (given or os.environ.get("PLACEMENT_BACKEND", "")).strip().lower()


def is_candidate(backend: Any, required: str) -> bool:
    """Indices refer to the first usable backend of which this holds."""
    return bool(backend.name.lower() == required if required else backend.is_automatic)


def vendors_packages() -> list[str]:
    """Return the import names of the packages that make up vendors' stacks."""
    from placement.vendors import packages

    return packages.vendors_packages()
