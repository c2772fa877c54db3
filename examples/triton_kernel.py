"""One function, with a Triton kernel where the device can run it and plain torch elsewhere.

pip install triton
TRITON_INTERPRET=1 python examples/triton_kernel.py    # the variable stands in for a GPU
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from placement import device_manager, to_device
from placement.kernels import kernel

EPSILON = 1e-6


@kernel
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * weight


@triton.jit
def normalise_row(x, weight, out, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, start = columns < width, tl.program_id(0) * width
    row = tl.load(x + start + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + epsilon)
    tl.store(out + start + columns, row * scale * tl.load(weight + columns, mask=inside), inside)


@rms_norm.register("triton")
def _(x: Tensor, weight: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return rms_norm.using("torch")(x, weight)  # this kernel has no backward pass
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    normalise_row[(x.numel() // width,)](x, weight.contiguous(), out, width, EPSILON, BLOCK=block)
    return out


def main() -> None:
    x, weight = to_device((torch.randn(4, 100), torch.randn(100)))
    backends = [backend.value for backend in device_manager.info().kernel_backends]
    print(f"{x.device} runs: {', '.join(backends)}")
    torch.testing.assert_close(rms_norm(x, weight).cpu(), rms_norm.using("torch")(x, weight).cpu())
    print("The best implementation agrees with plain torch.")


if __name__ == "__main__":
    main()
