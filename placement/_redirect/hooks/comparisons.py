"""Hooks for comparisons of devices, which match both CUDA and the real vendor."""

from __future__ import annotations

from typing import Any

from placement._redirect.devices import DeviceClass, as_cuda_device, names_cuda, real_device_type
from placement._redirect.rewrite import comparisons

__tracebackhide__ = True

_NAMES = (str, tuple, list, set, frozenset, dict)


def compare(left: Any, right: Any, how: str, is_on_the_left: bool) -> Any:
    """Compare a device's type or string, letting "cuda" also match the real device type.

    A program's test for the real vendor stays true, so that its workarounds still apply.
    """
    answer = comparisons.compare(left, right, how)
    text, other = (left, right) if is_on_the_left else (right, left)
    if not (isinstance(text, str) and names_cuda(text) and isinstance(other, _NAMES)):
        return answer
    kind = real_device_type("cuda")
    if kind == "cpu":
        return answer
    truth = kind + text[4:]
    really = comparisons.compare(*((truth, other) if is_on_the_left else (other, truth)), how)
    return (answer and really) if how in ("!=", "not in") else (answer or really)


def match_subject(subject: Any, *names: str) -> Any:
    """Return a `match`'s device or type as CUDA's, unless a case looks for the real type first."""
    is_a_device = type(subject) is DeviceClass
    if not (is_a_device or (isinstance(subject, str) and subject == "cuda")):
        return subject
    kind = real_device_type("cuda")
    found = [name for name in names if name in (kind, "cuda")]
    if kind != "cpu" and found[:1] == [kind]:
        return subject if is_a_device else kind
    return as_cuda_device(subject)


def comparable(value: Any) -> Any:
    """Return the emulated GPU as a CUDA device for `==`, and any other value unchanged.

    The one real device, `cpu:0`, stands for both `cuda` and `cuda:0`.
    """
    return as_cuda_device(value) if type(value) is DeviceClass and value.type == "cpu" else value
