"""Stand-ins for `torch.cuda`'s classes. What they make is torch's own, so no pickle names us."""

from __future__ import annotations

import copyreg
import pkgutil
from collections.abc import Callable
from typing import Any

__tracebackhide__ = True


class StandIn(type):
    make: Callable[..., Any]
    recognizes: Callable[[Any], bool]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return cls.make(*arguments, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return cls.recognizes(value)


def stand_in(
    path: str,
    make: Callable[..., Any],
    recognizes: Callable[[Any], bool] = lambda _: False,
    **attributes: Any,
) -> StandIn:
    module, _, name = path.rpartition(".")
    functions = {"make": staticmethod(make), "recognizes": staticmethod(recognizes)}
    return StandIn(name, (), {"__module__": module, **functions, **attributes})


def pickle_by_torchs_names() -> None:
    copyreg.pickle(
        StandIn, lambda each: (pkgutil.resolve_name, (f"{each.__module__}:{each.__name__}",))
    )
