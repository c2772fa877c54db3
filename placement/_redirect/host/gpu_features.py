"""Gives the emulated GPU the operators that torch has only for accelerators.

Libraries reach for these once they see CUDA: products with `out_dtype`, `SyncBatchNorm`, and
FlexAttention's gradients and log-sum-exp.
"""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.parallel import DistributedDataParallel

from placement._core import gpu_only
from placement._core.imports import after_import
from placement._redirect.host.sides import GPU
from placement._redirect.patches import patch

__tracebackhide__ = True


def start() -> None:
    """Register CPU kernels for the GPU's operators, and let FlexAttention see a GPU."""
    _register_kernels()
    patch(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)  # a refusal
    after_import("torch.nn.attention.flex_attention", _allow_gradients)
    after_import("torch.nn.attention.flex_attention", _make_masks_on_the_gpu)


@cache
def _register_kernels() -> torch.library.Library:
    """Register a CPU kernel for each GPU operator that has none. They last as the result does."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in gpu_only.PLAIN.items():
        exists = torch._C._dispatch_has_kernel(name)
        if exists and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            library.impl(name, kernel, "CPU")
    return library


def _allow_gradients(module: Any) -> None:
    """Patch FlexAttention's check of devices. Only its compiled kernel lacks a backward pass."""
    if hasattr(module, "_validate_device"):
        patch(module, "_validate_device", _check_without_gradients)


def _make_masks_on_the_gpu(module: Any) -> None:
    """Make the emulated GPU the default device of FlexAttention's masks, as a real one is.

    The defaults change in place, since programs hand these functions to `compile` and `lru_cache`.
    """
    for function in (module.create_mask, module.create_block_mask):
        parameters = inspect.signature(function).parameters.values()
        optional = (each for each in parameters if each.default is not each.empty)
        function.__defaults__ = tuple(GPU if x.name == "device" else x.default for x in optional)


def _check_without_gradients(check: Any, query: Tensor, key: Tensor, value: Tensor) -> None:
    check(query.detach(), key.detach(), value.detach())


def needs_a_gpus_compiler(node: Node) -> bool:
    """Return True for a call in a graph of `torch.compile` that Inductor takes only on a GPU."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if name.partition(".")[0] in ("mm", "bmm", "addmm", "baddbmm"):
        return any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
    if name != "flex_attention" or node.op != "call_function":
        return False
    options = [each for each in node.args if isinstance(each, dict)]
    wants_more = any(each.get("OUTPUT_LOGSUMEXP") for each in options)
    values = [each.meta.get("example_value") for each in node.all_input_nodes]
    has_a_gradient = any(isinstance(each, Tensor) and each.requires_grad for each in values)
    is_recorded = node.meta["example_value"][0].requires_grad  # which an older Dynamo loses
    return wants_more or is_recorded or (has_a_gradient and torch.is_grad_enabled())
