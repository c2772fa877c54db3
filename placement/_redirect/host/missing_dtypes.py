"""Computes the few calls that CUDA takes in an integer, boolean or complex dtype, unlike the CPU.

The list comes from the dtypes that torch's own samples of operators give for each device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

__tracebackhide__ = True

NAMES = ("histc", "trace", "abs", "absolute", "nansum", "nanmean")
_OVERLOADS = ("default", "out")
SPELLINGS = (*NAMES, *(f"{name}.{overload}" for name in NAMES for overload in _OVERLOADS))


def is_missing(name: str, arguments: Any, options: Any) -> bool:
    """Return True if only CUDA has the named function for the dtype of the call's input."""
    if name not in SPELLINGS or not isinstance(tensor := input_of(arguments, options), Tensor):
        return False
    name, dtype = _base_of(name), tensor.dtype
    if name == "histc":
        return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return dtype.is_complex if name in ("nansum", "nanmean") else dtype is torch.bool


def _base_of(name: str) -> str:
    """Return a name without its overload. Dynamo can compare a method's name, but not split it."""
    return [each for each in NAMES if name in (each, f"{each}.default", f"{each}.out")][0]


def input_of(arguments: Any, options: Any) -> Any:
    """Return a torch function's first argument, whether it was given by position or by name."""
    return arguments[0] if arguments else options.get("input", options.get("self"))


def compute(name: str, arguments: Any, options: Any) -> Any:
    """Give CUDA's result for a call that `is_missing`, by functions that the CPU has."""
    named = {key: options[key] for key in options if key not in ("input", "self", "out")}
    result = _compute(_base_of(name), input_of(arguments, options), arguments[1:], named)
    out = options.get("out")
    return result if out is None else out.resize_(result.shape).copy_(result)


def _compute(name: str, tensor: Tensor, rest: Any, options: Any) -> Tensor:
    """Compute the named function of a tensor whose dtype the CPU's own kernel refuses."""
    if name == "histc":  # counted in float64, which is exact
        return torch.histc(tensor.double(), *rest, **options).to(tensor.dtype)
    if name == "trace":
        return tensor.long().trace()
    if name in ("abs", "absolute"):
        return tensor.clone()
    total = tensor.masked_fill(tensor.isnan(), 0).sum(*rest, **options)
    if name == "nansum":
        return total
    return total / (~tensor.isnan()).sum(*rest, **{**options, "dtype": None})
