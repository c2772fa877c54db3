"""The two ways in which torch is changed, and how the simulator says no."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from placement._simulator import native


def replace(owner: Any, **values: object) -> None:
    """For what every build has. If a name has gone, torch would no longer see the replacement."""
    for name in values:
        getattr(owner, name)
    provide(owner, **values)


def provide(owner: Any, **values: object) -> None:
    """For what only some builds or versions have."""
    for name, value in values.items():
        native.hide_from_the_compiler(value)
        setattr(owner, name, value)


def refusal(what: str, remedy: str = "Test this part on a real GPU.") -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"The simulator has no {what}. {remedy}")

    return refuse


def answer(value: object = None) -> Callable[..., Any]:
    """A new function each time, since torch.compile tells torch's apart by their identity."""
    return lambda *_, **__: value
