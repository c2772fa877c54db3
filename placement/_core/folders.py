"""Where this library keeps things between runs."""

from __future__ import annotations

import os


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.join(os.path.expanduser("~"), ".cache")
    return os.path.join(home, "placement")
