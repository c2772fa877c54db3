"""Patches the few parts of torch that no function mode reaches."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

__tracebackhide__ = True


def patch(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Replace `owner.name` with a call of `ours`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        """Call the replacement, passing it the original function first."""
        return ours(original, *arguments, **options)

    vars(call).setdefault("__prepare_scriptable__", lambda: original)  # TorchScript compiles that
    setattr(owner, name, call)


def patch_static(owner: type, name: str, ours: Callable[..., Any]) -> None:
    """Patch a static or class method, so that a call through an instance passes no `self`."""
    patch(owner, name, ours)
    setattr(owner, name, staticmethod(vars(owner)[name]))
