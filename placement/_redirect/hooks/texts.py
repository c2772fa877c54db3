"""Hooks for code that turns values into text, which give the redirected device its CUDA name."""

from __future__ import annotations

from operator import attrgetter, itemgetter
from types import BuiltinFunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from placement._redirect.devices import DeviceClass, as_cuda_device

__tracebackhide__ = True


def converter(function: Any) -> Any:
    """Wrap a function such as `str` or `"{}".format`, so that it gets CUDA's devices."""
    if is_dynamo_compiling():
        return _text_of if function is str else function
    is_pythons = function is str or type(function) in (BuiltinFunctionType, attrgetter)
    return _Converter(function) if is_pythons else function


def _text_of(value: Any, *rest: Any) -> str:
    return str(as_cuda_device(value), *rest)


class _Converter:
    """Calls a function with CUDA's devices, and has that function's attributes and pickle."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, /, *values: Any, **fields: Any) -> Any:
        return self._function(*named(values), **named(fields))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> Any:
        return itemgetter(0), ((self._function,),)


def named(values: Any) -> Any:
    """Return a value, or a tuple, list or dict of them, with the redirected device as CUDA's."""
    kind = type(values)
    if (kind is tuple or kind is list) and any(type(each) is DeviceClass for each in values):
        return kind([as_cuda_device(each) for each in values])
    if kind is dict and any(type(each) is DeviceClass for each in values.values()):
        return {key: as_cuda_device(each) for key, each in values.items()}
    return as_cuda_device(values) if kind is DeviceClass else values
