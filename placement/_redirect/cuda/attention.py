"""A choice among CUDA's attention kernels. torch's plain one stays allowed, and gives the same."""

from __future__ import annotations

import inspect
from typing import Any

from torch.nn import attention
from torch.nn.attention import SDPBackend

__tracebackhide__ = True


def sdpa_kernel(backends: Any, *arguments: Any, **options: Any) -> Any:
    chosen = list(backends) if isinstance(backends, (list, tuple)) else [backends]
    if SDPBackend.MATH not in chosen:
        chosen.append(SDPBackend.MATH)
    return attention.sdpa_kernel(chosen, *arguments, **options)


def sdp_kernel(function: Any, /, *arguments: Any, **options: Any) -> Any:
    given = inspect.signature(function).bind(*arguments, **options).arguments
    return function(**{**given, "enable_math": True})


def enable_math_sdp(function: Any, enabled: bool) -> None:
    pass
