"""Runs half precision through float32, where the CPU has no kernel for it, or no fast one.

A GPU's kernels also accumulate in float32, and round once. Our kernels lie below autograd, so they
serve the backward pass and compiled code too.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map_only

from placement._redirect.host.sides import this_thread
from placement._redirect.report import notes

__tracebackhide__ = True

_OPERATORS = """mm addmm bmm baddbmm addbmm _convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward"""
# On any CPU, these lack a half-precision kernel, or round positions that CUDA keeps in float32.
_ALWAYS = """grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    smooth_l1_loss_backward"""
# The functions that call `_OPERATORS`. Our kernels slow every call down, so they are registered
# only once half precision is first used.
PRODUCTS = """linear bilinear matmul __matmul__ __rmatmul__ mm addmm bmm baddbmm addbmm einsum
    tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d lstm gru
    rnn_tanh rnn_relu scaled_dot_product_attention multi_head_attention_forward"""
_NO_KERNEL = re.compile(
    r"(not implemented for '|[Uu]nsupported dtype |of type: |Double but found )"
    r"(Half|BFloat16|ComplexHalf)"
)
_HALVES = (torch.float16, torch.bfloat16)
_LEAST_FLOAT16 = 2.0**-24
_FEW_ROWS = 8  # for these, converting the weights takes longer than the product


def start() -> None:
    """Register the kernels that every CPU needs, and find which dtypes are slow here."""
    library = _register_float32_kernels(_ALWAYS, _HALVES)
    library.impl("exponential_", _exponential_kernel, "BackendSelect", with_keyset=True)
    slow_dtypes()  # asked now, since inside a JIT trace its operators would raise


def overloads(names: str) -> Iterator[Any]:
    """Yield each overload of the ATen operators with these space-separated names, if present."""
    for name in names.split():
        if packet := getattr(torch.ops.aten, name, None):
            yield from (getattr(packet, overload) for overload in packet.overloads())


@cache
def slow_dtypes() -> frozenset[torch.dtype]:
    """Return the half-precision dtypes for which this CPU has no fast matrix products."""
    questions = {
        torch.float16: "_is_mkldnn_fp16_supported",
        torch.bfloat16: "_is_mkldnn_bf16_supported",
    }
    has_onednn = torch.backends.mkldnn.is_available()
    fast = {d for d, name in questions.items() if has_onednn and getattr(torch.ops.mkldnn, name)()}
    # oneDNN takes bfloat16 on any CPU with AVX-512, but emulates it on the first of those.
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and not _has_bfloat16_instructions():
        fast.discard(torch.bfloat16)
    return frozenset(questions.keys() - fast)


def _has_bfloat16_instructions() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)())


def widen_if_slow(dtype: torch.dtype) -> bool:
    """Route matrix products through float32 if this dtype is slow here, and return True if so.

    That lasts for the rest of the process, and covers each slow dtype.
    """
    if is_slow := dtype in slow_dtypes():
        notes.change(f"products in {dtype} go through float32")
        _register_float32_kernels(_OPERATORS, slow_dtypes())
    return is_slow


@cache
def _register_float32_kernels(names: str, dtypes: Collection[torch.dtype]) -> torch.library.Library:
    """Register kernels that run the named operators in float32, when they are given these dtypes.

    They last as long as the returned library does.
    """
    library = torch.library.Library("aten", "IMPL")
    for operator in overloads(names):
        overload = operator.name().partition(".")[2]
        if overload == "" or (overload == "out" and "mm" in operator.name()):
            # Every call passes this key, and these operators have nothing of their own there.
            kernel = partial(_float32_kernel, operator, dtypes)
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library


def _float32_kernel(
    operator: Any, dtypes: Any, keys: Any, /, *arguments: Any, **options: Any
) -> Any:
    """Run an operator in float32 and cast back, if it has one of `dtypes` and converting pays."""
    keys = keys.remove(DispatchKey.BackendSelect)
    with torch._C.DisableTorchFunction():
        dtype: Any = getattr(arguments[0], "dtype", None)  # a gradient may be undefined
        if dtype not in dtypes or not _should_use_float32(operator, keys, arguments, options):
            return operator.redispatch(keys, *arguments, **options)
        wide = {name: _upcast(value, dtype) for name, value in options.items()}
        result = operator.redispatch(keys, *[_upcast(each, dtype) for each in arguments], **wide)
        if "out" in options:
            return options["out"].resize_(result.shape).copy_(result)
        if isinstance(result, Tensor):
            return result.to(dtype)
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            return result[0].to(dtype), result[1]  # the sums of exponentials are always float32
        return tuple(each if each is None else each.to(dtype) for each in result)


def _exponential_kernel(keys: Any, tensor: Tensor, /, *arguments: Any, **options: Any) -> Any:
    """Draw exponential numbers, none of which on the emulated GPU rounds to 0, as on CUDA.

    Gumbel noise and sampling take their logarithm, or divide by them.
    """
    keys = keys.remove(DispatchKey.BackendSelect)
    with torch._C.DisableTorchFunction():
        torch.ops.aten.exponential_.default.redispatch(keys, tensor, *arguments, **options)
        is_narrow = tensor.dtype is torch.float16 and not this_thread.is_in_a_host_call
        if is_narrow and keys.highestPriorityTypeId() == DispatchKey.CPU:
            torch.ops.aten.clamp_min_.default.redispatch(keys, tensor, _LEAST_FLOAT16)
    return tensor


def _should_use_float32(operator: Any, keys: Any, arguments: Any, options: Any) -> bool:
    """Return True if running this half-precision product in float32 is both valid and faster.

    A mix of dtypes gives False, since it must stay an error.
    """
    if keys.highestPriorityTypeId() != DispatchKey.CPU:
        return False
    tensors = [each for each in (*arguments, options.get("out")) if isinstance(each, Tensor)]
    if "attention" not in operator.name() and any(t.dtype != tensors[0].dtype for t in tensors):
        return False
    if operator.name().partition(".")[0] in ("aten::mm", "aten::addmm"):
        rows, weights = arguments[1:3] if "add" in operator.name() else arguments
        return not (
            rows.dim() == 2 == weights.dim() and len(rows) < _FEW_ROWS and weights.stride(0) == 1
        )
    return True


def _upcast(value: Any, dtype: torch.dtype) -> Any:
    """Return a tensor of the half-precision `dtype` in 32 bits, and any other value unchanged."""
    is_narrow = isinstance(value, Tensor) and value.dtype.to_real() is dtype
    return value.to(torch.promote_types(value.dtype, torch.float32)) if is_narrow else value


def call_with_float32_fallback(function: Any, arguments: Any, options: Any) -> Any:
    """Call a torch function, and retry in float32 if the CPU has no half-precision kernel."""
    try:
        return function(*arguments, **options)
    except RuntimeError as error:
        if not lacks_a_kernel(error, function, options):
            raise
    return call_in_float32(function, arguments, options)


def lacks_a_kernel(error: RuntimeError, function: Any, options: Any) -> bool:
    """Return True if the call failed for lack of a half-precision kernel, and is not in place."""
    name = getattr(function, "__name__", "").partition(".")[0]
    writes = name.endswith("_") or "out" in options or options.get("inplace")
    return not writes and bool(_NO_KERNEL.search(str(error)))


def call_in_float32(function: Any, arguments: Any, options: Any) -> Any:
    """Call a function on float32 copies of its half-precision tensors, and cast the result back."""
    tensors = (each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor))
    reals = (each.dtype.to_real() for each in tensors)
    dtype = next((each for each in reals if each in _HALVES), torch.float32)
    notes.change(f"{function.__name__} in {dtype} goes through float32")
    arguments, options = tree_map_only(Tensor, partial(_upcast, dtype=dtype), (arguments, options))
    result = function(*arguments, **options)
    narrow = {torch.float32: dtype}
    if dtype is torch.float16:
        narrow[torch.complex64] = torch.complex32
    return tree_map_only(Tensor, lambda each: each.to(narrow.get(each.dtype, each.dtype)), result)
