"""Attention is always computed the plain way. But CUDA's choice of a kernel decides whether a call
is refused, and how its result is laid out, so that choice is made here too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as backends

from placement._simulator import native
from placement._simulator.rules import HALVES

_OPERATOR = "aten::scaled_dot_product_attention"


def install() -> None:
    for key in ("CUDA", "AutogradCUDA"):
        native.give_kernel(_OPERATOR, key, _attend)


def _attend(keys: object, query: Tensor, *arguments: Any, **options: Any) -> Tensor:
    kernel = _choice(query, *arguments, **options)
    operator = torch.ops.aten.scaled_dot_product_attention.default
    plain = torch._C.DispatchKey.CompositeImplicitAutograd
    result: Tensor = operator._op_dk(plain, query, *arguments, **options)
    # The efficient kernel puts a token's heads together. The others follow the query.
    if kernel == "efficient" or (kernel != "math" and query.stride(1) < query.stride(2)):
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


def _choice(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> str:
    """As on an A100."""
    parts = query, key, value
    if all(part.dim() == 4 and part.stride(-1) == 1 and len(part) == len(query) for part in parts):
        is_half, widths = query.dtype in HALVES, [part.size(-1) for part in parts]
        fits_flash = attn_mask is None and not (is_causal and query.size(2) != key.size(2))
        if (
            backends.flash_sdp_enabled()
            and is_half
            and fits_flash
            and widths[0] == widths[2] <= 256
        ):
            return "flash"
        is_aligned = all(width * query.itemsize % 16 == 0 for width in widths)
        is_grouped = query.size(1) != key.size(1)
        is_narrow = is_half or query.dtype is torch.float32
        if backends.mem_efficient_sdp_enabled() and is_narrow and is_aligned and not is_grouped:
            return "efficient"
        if backends.cudnn_sdp_enabled() and not backends.math_sdp_enabled() and is_half:
            return "cudnn"
    if not backends.math_sdp_enabled():
        raise RuntimeError(
            "No available kernel. None of those that are enabled takes these arguments, on the "
            "simulator as on CUDA."
        )
    return "math"
