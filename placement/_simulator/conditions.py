"""Imitates CUDA's kernels where they differ from the CPU's only for some arguments.

A condition wraps the CPU kernel of a family of operators. It takes that kernel, and the call's
arguments by name. Python is slow, so no common operator belongs here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from placement._simulator import native
from placement._simulator.rules import HALVES, INTEGERS
from placement._simulator.settings import state

Kernel = Callable[..., Any]
Condition = Callable[..., Any]


def _nondeterministic_if(kernel_name: str, applies: Callable[..., object]) -> Condition:
    """Return a kernel wrapper that gives torch's nondeterminism alert if `applies` to a call."""

    def check(kernel: Kernel, /, **given: Any) -> Any:
        """Run the kernel, but first raise or warn if deterministic mode forbids this call."""
        if torch.are_deterministic_algorithms_enabled() and applies(**given):
            native.call("alert_not_deterministic", kernel_name)
        return kernel(**given)

    return check


def _raises_if(message: str, applies: Callable[..., object]) -> Condition:
    """Return a kernel wrapper that raises RuntimeError with `message` if `applies` to a call."""

    def check(kernel: Kernel, /, **given: Any) -> Any:
        """Raise if CUDA rejects these arguments, and otherwise run the kernel."""
        if applies(**given):
            raise RuntimeError(f"{message}, on the simulator as on CUDA")
        return kernel(**given)

    return check


def _with_contiguous_result(kernel: Kernel, /, **given: Any) -> Any:
    """Run the kernel and, when simulating CUDA, make a new result contiguous as CUDA's is.

    The CPU's kernel keeps channels-last strides, which decides whether a later `view` fails.
    """
    result = kernel(**given)
    is_own = state.is_cuda and "out" not in given  # the strides of `sim` are the CPU's
    return tree_map_only(Tensor, Tensor.contiguous, result) if is_own else result


def _synchronizes_if(applies: Callable[..., object]) -> Condition:
    """Return a kernel wrapper that makes the host wait for the device if `applies` to a call."""

    def check(kernel: Kernel, /, **given: Any) -> Any:
        """Make the host wait for the device if CUDA would here, then run the kernel."""
        if applies(**given):
            native.call(
                "note_wait", next(x for x in given.values() if isinstance(x, Tensor)).get_device()
            )
        return kernel(**given)

    return check


def _widened(*dtypes: torch.dtype) -> Condition:
    """Return a kernel wrapper that computes in float64 for `dtypes`, which the CPU kernel lacks."""

    def compute(kernel: Kernel, /, **given: Any) -> Any:
        """Run the kernel in a wider dtype if the CPU lacks this one, and cast the result back."""
        narrow = next(value for value in given.values() if isinstance(value, Tensor)).dtype
        if narrow not in dtypes:
            return kernel(**given)
        wider = {narrow: torch.float64}
        if narrow in (torch.float16, torch.complex32):  # an FFT turns one into the other
            wider = {torch.float16: torch.float64, torch.complex32: torch.complex128}
        narrower = {wide: each for each, wide in wider.items()}
        result = _cast(kernel(**_cast(given, wider)), narrower)
        out = given.get("out", given.get("grad_input"))
        return result if out is None else out.resize_(result.shape).copy_(result)

    return compute


def widened_if_the_cpu_lacks_half(kernel: Kernel, /, **given: Any) -> Any:
    """Run an extension's CPU kernel, and retry in float32 if it does not support float16.

    An extension's CUDA kernel nearly always takes float16, and its CPU kernel often does not.
    """
    try:
        return kernel(**given)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):
            raise
    return _cast(
        kernel(**_cast(given, {torch.float16: torch.float32})), {torch.float32: torch.float16}
    )


def _cast(thing: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    """Cast each tensor in a nested structure by the mapping from old dtype to new."""
    return tree_map_only(Tensor, lambda each: each.to(dtypes.get(each.dtype, each.dtype)), thing)


def _rrelu(kernel: Kernel, /, **given: Any) -> Any:
    """Run a float16 RReLU in float32, and copy back the noise that the backward pass needs."""
    if given["self"].dtype is not torch.float16 or "out" in given:
        return kernel(**given)
    wide = _cast(given, {torch.float16: torch.float32})
    result = kernel(**wide)
    given["noise"].copy_(wide["noise"])
    return given["self"].copy_(result) if result is wide["self"] else result.half()


def _exponential(kernel: Kernel, /, **given: Any) -> Any:
    """Draw exponential numbers, none of which rounds to 0 in float16, as on CUDA."""
    drawn = kernel(**given)
    return drawn.clamp_min_(2.0**-24) if drawn.dtype is torch.float16 else drawn


def _fft(kernel: Kernel, /, **given: Any) -> Any:
    """Run an FFT, but raise as cuFFT does in half precision unless sizes are powers of two."""
    sizes = [given["self"].size(dim) for dim in given["dim"]]
    sizes[-1:] = [given["last_dim_size"]] if "last_dim_size" in given else sizes[-1:]
    if given["self"].dtype in (torch.float16, torch.complex32) and any(n & n - 1 for n in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, on the simulator as on CUDA, but got a signal size of {sizes}"
        )
    return kernel(**given)


def _ldexp(kernel: Kernel, /, **given: Any) -> Any:
    """Run `ldexp`, but reject an integer exponent on another device, even a CPU scalar.

    CUDA has a separate kernel for integer exponents, which takes no CPU scalar.
    """
    base, exponent = given["self"], given["other"]
    is_native = base.is_floating_point() and not exponent.is_floating_point()
    if is_native and base.device != exponent.device:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{base.device} and {exponent.device}! (in aten::ldexp)"
        )
    return kernel(**given)


def _lstsq(kernel: Kernel, /, **given: Any) -> Any:
    """Run `linalg.lstsq` with the "gels" driver, and reject any other, as CUDA does."""
    if (given.get("driver") or "gels").lower() != "gels":
        raise RuntimeError(
            "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA"
        )
    return kernel(**given | {"driver": "gels"})


_NO_REDUCTION, _MAX_MODE = 0, 2

CONDITIONS: list[tuple[str, Condition]] = [
    ("histc", _widened(*INTEGERS)),
    (
        """
        avg_pool3d avg_pool3d_backward multi_margin_loss multi_margin_loss_backward
        multilabel_margin_loss_forward multilabel_margin_loss_backward
        _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
        _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
        grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
        """,
        _widened(*HALVES),
    ),
    ("_fft_r2c _fft_c2c _fft_c2r", _widened(torch.float16, torch.complex32)),
    ("_fft_r2c _fft_c2c _fft_c2r", _fft),
    ("_sample_dirichlet _standard_gamma", _widened(*HALVES)),
    ("native_group_norm reflection_pad2d reflection_pad3d pixel_shuffle", _with_contiguous_result),
    ("_int_mm", _raises_if("self.size(0) must be over 16", lambda self, **_: len(self) <= 16)),
    (
        "_scaled_mm _scaled_mm_v2",
        _raises_if("float8 products need a compute capability of 8.9", lambda **_: state.is_cuda),
    ),
    ("rrelu_with_noise", _rrelu),
    ("exponential", _exponential),
    ("ldexp", _ldexp),
    ("linalg_lstsq", _lstsq),
    ("repeat_interleave", _synchronizes_if(lambda output_size=None, **_: output_size is None)),
    ("equal", _synchronizes_if(lambda self, other: self.shape == other.shape and self.numel())),
    ("histc", _synchronizes_if(lambda min=0, max=0, **_: min == max)),
    (
        "histc",
        _nondeterministic_if(
            "_histc_cuda with floating point input", lambda self, **_: self.is_floating_point()
        ),
    ),
    (
        "bincount",
        _nondeterministic_if("_bincount_cuda", lambda weights=None, **_: weights is not None),
    ),
    (
        "median nanmedian",
        _nondeterministic_if("median CUDA with indices output", lambda **given: "dim" in given),
    ),
    ("put", _nondeterministic_if("put_", lambda accumulate=False, **_: accumulate)),
    (
        "scatter_reduce",
        _nondeterministic_if("scatter_reduce_cuda_prod_", lambda reduce, **_: reduce == "prod"),
    ),
    (
        "nll_loss2d_forward",
        _nondeterministic_if(
            "nll_loss2d_forward_out_cuda_template",
            lambda reduction, **_: reduction != _NO_REDUCTION,
        ),
    ),
    (
        "_embedding_bag_backward _embedding_bag_dense_backward",
        _nondeterministic_if(
            "embedding_bag_backward_cuda_max", lambda mode, **_: mode == _MAX_MODE
        ),
    ),
]
