"""Comparisons of devices, which get CUDA's answer, and the real vendor's too."""

from __future__ import annotations

from typing import Any

import torch

from placement._redirect.devices import DeviceClass, as_cuda, names_cuda, real_type
from placement._redirect.rewrite import comparisons

__tracebackhide__ = True

_NAMES = (str, tuple, list, set, frozenset, dict)


def compare(left: Any, right: Any, how: str, is_on_the_left: bool) -> Any:
    """A device's type is `cuda`, but a test for its real vendor stays true, for its workarounds."""
    answer = comparisons.compare(left, right, how)
    text, other = (left, right) if is_on_the_left else (right, left)
    if not (isinstance(text, str) and names_cuda(text) and isinstance(other, _NAMES)):
        return answer
    kind = real_type("cuda")
    if kind == "cpu":
        return answer
    truth = kind + text[4:]
    really = comparisons.compare(*((truth, other) if is_on_the_left else (other, truth)), how)
    return (answer and really) if how in ("!=", "not in") else (answer or really)


def matched(subject: Any, *names: str) -> Any:
    """Return the real vendor's name in place of `cuda`, if a `match` looks for that one first."""
    if not (isinstance(subject, str) and subject == "cuda") or (kind := real_type("cuda")) == "cpu":
        return subject
    found = [name for name in names if name in (kind, "cuda")]
    return found[0] if found else subject


def comparable(value: Any) -> Any:
    """Return a device as CUDA's, since one real device may stand for both `cuda` and `cuda:0`."""
    if type(value) is not DeviceClass:
        return value
    is_cuda, index = as_cuda(value)
    if not is_cuda or value.type != "cpu":
        return value
    return torch.device("cuda" if index is None else f"cuda:{index}")
