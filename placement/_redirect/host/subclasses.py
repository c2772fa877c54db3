"""Keeps sides (host or emulated GPU) for tensor subclasses, whose constructors no mode sees."""

from __future__ import annotations

from typing import Any

from torch import Tensor, TypedStorage
from torch.compiler import is_dynamo_compiling

from placement._redirect.host.exported_calls import with_side
from placement._redirect.host.sides import HOST, mark_side, own_storage, side_named
from placement._redirect.patches import patch_static

__tracebackhide__ = True


def start() -> None:
    """Patch the constructors of tensors, so that each result is on the host or the emulated GPU."""
    patch_static(Tensor, "__new__", construct_on_the_host)
    patch_static(Tensor, "_make_wrapper_subclass", _wrap)


def construct_on_the_host(construct: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call a constructor such as `torch.FloatTensor`, and mark its result as on the host.

    A result that shares an argument's memory keeps that one's side.
    """
    made = construct(*arguments, **options)
    is_shared = any(isinstance(each, (Tensor, TypedStorage)) for each in arguments)
    return made if is_shared or is_dynamo_compiling() else mark_side(made, HOST)


def _wrap(wrap: Any, /, *arguments: Any, **options: Any) -> Any:
    """Make a wrapper tensor on plain `cpu`, as all others are, and mark it as host or GPU."""
    side = next(filter(None, map(side_named, (*arguments, *options.values()))), None)
    arguments, options = with_side(HOST, arguments, options)
    wrapper = wrap(*arguments, **options)
    if side is not None and side is not HOST:  # plain `cpu` may have come from torch, for either
        mark_side(own_storage(wrapper), side)
    return wrapper
