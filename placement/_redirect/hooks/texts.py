"""Hooks for code that turns values into text, which give the redirected device its CUDA name."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any

from placement._redirect.devices import DeviceClass, as_cuda_device

__tracebackhide__ = True


def converter(function: Any) -> Any:
    """Wrap `str`, `"{}".format` or an `attrgetter`, to give it the redirected device as CUDA's."""
    is_a_template = type(getattr(function, "__self__", None)) is str
    is_pythons = function is str or is_a_template or type(function) is attrgetter
    return partial(_convert, function) if is_pythons else function


def _convert(function: Any, /, *values: Any, **fields: Any) -> Any:
    return function(*named(values), **named(fields))


def named(values: Any) -> Any:
    """Return a value, or a tuple, list or dict of them, with the redirected device as CUDA's."""
    kind = type(values)
    if (kind is tuple or kind is list) and any(type(each) is DeviceClass for each in values):
        return kind([as_cuda_device(each) for each in values])
    if kind is dict and any(type(each) is DeviceClass for each in values.values()):
        return {key: as_cuda_device(each) for key, each in values.items()}
    return as_cuda_device(values) if kind is DeviceClass else values
