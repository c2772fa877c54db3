"""Tells from a `to` method's signature whether it takes a device, and how to call it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from placement._core.torch_facts import torch_knows

# What else `to` is commonly given: `length.to("km")`.
_NOT_DEVICES = frozenset({"unit", "units", "dtype", "type", "format", "fmt", "currency"})
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class OwnTo(NamedTuple):
    parameters: dict[str, Parameter]  # those after `self`
    keyword: str | None  # under which it takes the device, if not as its first argument
    is_guess: bool = False  # it counts only on an object with a `device` attribute

    @property
    def takes_dtype(self) -> bool:
        names_it = "dtype" in self.parameters or self._has(Parameter.VAR_KEYWORD)
        return names_it or self._has(Parameter.VAR_POSITIONAL, among_the_first=2)

    def _has(self, kind: object, among_the_first: int | None = None) -> bool:
        return any(each.kind is kind for each in [*self.parameters.values()][:among_the_first])

    def arguments(
        self,
        thing: object,
        device: torch.device | None,
        dtype: torch.dtype | None,
        non_blocking: bool,
    ) -> tuple[list[Any], dict[str, Any]]:
        """Give `dtype` only if it `takes_dtype`."""
        args: list[Any] = [] if self.keyword else [device]
        kwargs: dict[str, Any] = {self.keyword: device} if self.keyword else {}
        wanted = self.parameters.get("dtype")
        if dtype and not (wanted or self.keyword) and self._has(Parameter.VAR_POSITIONAL, 2):
            args.append(dtype)
        elif dtype:
            kwargs["dtype"] = dtype
        elif wanted and wanted.default is wanted.empty:  # it cannot be left out
            present = inspect.getattr_static(thing, "dtype", None)  # a property sums up a mix
            kwargs["dtype"] = present if isinstance(present, torch.dtype) else None
        if non_blocking and "non_blocking" in self.parameters:
            kwargs["non_blocking"] = True
        return args, kwargs


def describe(method: Callable[..., Any], *, is_bound: bool = False) -> OwnTo | None:
    """None for a method that converts to something other than a device."""
    try:
        listed = list(inspect.signature(method).parameters.values())
    except (TypeError, ValueError):
        return None
    if listed and not is_bound and listed[0].kind is not Parameter.VAR_POSITIONAL:
        del listed[0]
    if not listed:
        return None
    first, parameters = listed[0], {parameter.name: parameter for parameter in listed}
    keyword = first.name if first.kind is Parameter.KEYWORD_ONLY else None
    if first.kind is Parameter.VAR_POSITIONAL or _names_a_device(first):
        return OwnTo(parameters, keyword)
    required = {p.name for p in listed if p.default is p.empty and p.kind not in _VARIADIC}
    if "device" in parameters and required <= {"device", "dtype"}:
        return OwnTo(parameters, "device")
    if first.kind is Parameter.VAR_KEYWORD:
        return OwnTo(parameters, "device", is_guess=True)
    if required <= {first.name} and _NOT_DEVICES.isdisjoint(first.name.lower().split("_")):
        return OwnTo(parameters, keyword, is_guess=True)
    return None


def _names_a_device(parameter: Parameter) -> bool:
    name, annotation = parameter.name.lower(), str(parameter.annotation)
    spellings = ("torch.device", "DEVICE_TYPING", "DeviceLike")
    return "device" in name or "dev" in name.split("_") or any(s in annotation for s in spellings)


def has_a_device(thing: object) -> bool:
    """Asks no `__getattr__`: a quantity that wraps a tensor would pass the question on."""
    found = inspect.getattr_static(thing, "device", False)
    return torch_knows(found) if isinstance(found, str) else found is not False  # not a thermometer
