"""The names by which rewritten code reaches this package. This module imports no torch.

They are builtins, so that no module of the program gains a name.
"""

from __future__ import annotations

import builtins
from collections.abc import MutableMapping
from typing import Any

_published: dict[str, Any] = {}


def builtin_name(hook: str) -> str:
    return f"__placement_{hook}__"  # Python mangles no name that ends so


def publish(**hooks: object) -> None:
    """Each must be a callable or a constant, or `torch.compile` could not read it."""
    _published.update({builtin_name(hook): value for hook, value in hooks.items()})
    vars(builtins).update(_published)


def share_with(variables: MutableMapping[str, Any]) -> None:
    """For code that will run without the usual builtins."""
    variables.update(_published)
