"""Gives gloo what NCCL has: support for device tensors, and all of its collectives and results.

Our kernels run before torch's own, so they serve `DistributedDataParallel` too. They also keep
these operators from a vendor's CPU fallback, which would lose their results, since the operators
declare no writes.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey
from torch._C._distributed_c10d import _resolve_process_group
from torch.utils._pytree import tree_leaves, tree_map_only

from placement._core import like_nccl
from placement._core.like_nccl import POINT_TO_POINT, tensors_in
from placement._redirect.cuda import scaled_sums, works
from placement._redirect.devices import is_cuda
from placement._redirect.report import notes
from placement._redirect.target import target

__tracebackhide__ = True

_FUNCTIONAL = """all_reduce all_reduce_coalesced broadcast all_to_all_single all_gather_into_tensor
    all_gather_into_tensor_coalesced reduce_scatter_tensor reduce_scatter_tensor_coalesced"""
_NO_TIMEOUT = -1


@cache
def register_gloo_kernels() -> torch.library.Library:
    """Register the kernels that let gloo stand for NCCL. They last as long as the result does."""
    library = torch.library.Library("c10d", "IMPL")
    # On a lazy device, functionalization has removed the in-place writes before BackendSelect.
    keys = ["Functionalize"] * target.backend.has_steps + ["BackendSelect"]
    if target.backend.has_steps:
        _guard_functional_collectives()
    else:
        scaled_sums.register_functional_kernels(_is_ours)
    scaled_sums.patch_groups(_is_ours)
    works.start()
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, name = full_name.partition("::")
        for key in keys if space == "c10d" and name != "check_for_nan" else ():
            kernel = partial(_run_collective, name, getattr(DispatchKey, key))
            library.impl(name, kernel, key, with_keyset=True)
    return library


@cache
def _guard_functional_collectives() -> torch.library.Library:
    """Make functional collectives refuse gloo on a lazy device, whose kernels ignore the group."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in _FUNCTIONAL.split():
        operator = getattr(torch.ops._c10d_functional, name).default
        library.impl(name, partial(_run_unless_gloo, operator), "BackendSelect", with_keyset=True)
    return library


def _run_unless_gloo(operator: Any, keys: Any, /, *arguments: Any) -> Any:
    """Run a functional collective, or raise if gloo would be given a device tensor."""
    group, device = _resolve_process_group(arguments[-1]), tree_leaves(arguments)[0].device
    if device.type != "cpu" and _uses_gloo(group, device):
        target.refuse(f"{operator.name()} over gloo", 'Make the group with "nccl".')
    return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments)


def _is_ours(group: Any, tensor: Tensor) -> bool:
    """Return True if gloo serves this tensor, and its device has no kernels for NCCL's results."""
    has_its_own = not tensor.is_cpu and target.backend.gloo_takes_its_tensors
    return not has_its_own and _uses_gloo(group, tensor.device)


def _is_left_to_gloo(name: str, group: Any, tensor: Tensor) -> bool:
    """Return True for a barrier, or a transfer of host tensors where the program asked for gloo.

    Not for a reduction, which gloo may get wrong, nor for a device tensor, since on CUDA a mesh
    adds NCCL to such a group.
    """
    asked = target.group_backends.get(group) or target.group_backends.get(dist.group.WORLD or dist)
    return "barrier" in name or (asked == "gloo" and "reduce" not in name and not is_cuda(tensor))


def _uses_gloo(group: Any, device: torch.device) -> bool:
    """Return True if gloo is the backend that would serve this device in the process group."""
    if device.type not in [each.type for each in group._device_types]:
        device = torch.device("cpu")
        if device not in group._device_types:
            return False
    return bool(group._get_backend(device).name() == "gloo")


def _run_collective(name: str, key: Any, keys: Any, /, *arguments: Any) -> Any:
    """Run a c10d operator, through the host and with NCCL's result where gloo needs that.

    The operator's arguments are tensors, then the group, then options.
    """
    place = next(n for n, each in enumerate(arguments) if isinstance(each, torch.ScriptObject))
    buffers, options = arguments[:place], arguments[place + 1 :]
    tensors, group = tensors_in(buffers), dist.ProcessGroup.unbox(arguments[place])
    usual = partial(_operator(name).redispatch, keys.remove(key))
    with torch._C.DisableTorchFunction():
        if not tensors:
            return usual(*arguments)
        first = tensors[0]
        if not (first.is_cpu or target.backend.gloo_takes_its_tensors):
            if _uses_gloo(group, first.device):
                return _run_through_the_host(name, buffers, group, options)
            return usual(*arguments)
        if not _is_ours(group, first) or _is_left_to_gloo(name, group, first):
            return usual(*arguments)
        return _run_like_nccl(usual, name, buffers, group, options)


def _run_like_nccl(usual: Any, name: str, buffers: Any, group: Any, options: Any) -> Any:
    """Run a collective of CPU tensors with NCCL's result. `usual` starts gloo's own."""
    with torch._C._AutoDispatchBelowADInplaceOrView():  # autograd sees no collective's writes
        views, scaling = like_nccl.as_gloo_takes(name, buffers), scaled_sums.current.get()
        if _finish_if_gloo_cannot(name, views, group, options, scaling):
            return _operator_result(name, buffers[0], works.completed(buffers[0]))
        if "reduce" in name:
            views = like_nccl.before_reducing(scaling, name, views, group, options)
    work = _work_in(usual(*views, group.boxed(), *options))
    if name in POINT_TO_POINT:
        works.note_a_transfer(work)
    elif like_nccl.is_float8(tensors_in(buffers)[0]):  # whose future would hold bytes
        work.wait()
        work = works.completed(buffers[0])
    return _operator_result(name, buffers[0], work)


def _finish_if_gloo_cannot(name: str, buffers: Any, group: Any, options: Any, scaling: Any) -> bool:
    """Run a collective to its end and return True, if gloo's result needs more work afterwards.

    Any other is left to run in the background.
    """
    if "reduce_scatter" in name or like_nccl.divides_afterwards(scaling, buffers):
        like_nccl.reduce(_run_on_gloo, scaling, name, buffers, group, *options)
    elif name == "alltoall_":
        like_nccl.all_to_all(_run_on_gloo, group, *buffers)
    elif name == "allgather_" and len({each.shape for each in buffers[0][0]}) > 1:
        like_nccl.all_gather(_run_on_gloo, group, buffers[0][0], buffers[1][0])
    else:
        return False
    return True


def _run_on_gloo(name: str, buffers: Any, group: Any, *options: Any) -> None:
    """Run a collective on gloo, and wait until it has finished."""
    if "reduce_scatter" in name:
        _reduce_and_scatter(buffers[0], buffers[1], group, options[0])
        return
    operator, arguments = _operator(name), [*buffers, group.boxed(), *options]
    required = sum(not each.has_default_value() for each in operator._schema.arguments)
    timeout = [_NO_TIMEOUT] * (required - len(arguments))  # which an older torch requires
    _work_in(operator._op_dk(DispatchKey.CPU, *arguments, *timeout)).wait()


def _reduce_and_scatter(outputs: Any, inputs: Any, group: Any, how: Any) -> None:
    """Reduce each whole input, and keep this rank's part. Before torch 2.9, gloo only sums."""
    if isinstance(outputs, Tensor):
        outputs, inputs = [outputs], [inputs]
    for output, given in zip(outputs, inputs, strict=True):
        is_a_list = isinstance(given, list)
        sizes = [each.numel() for each in given] if is_a_list else [output.numel()] * group.size()
        whole = torch.cat([each.flatten() for each in tensors_in(given)])
        mine = whole.split(sizes)[group.rank()].view_as(output)
        _run_on_gloo("allreduce_", ([whole],), group, how, None)
        output.copy_(mine)


def _run_through_the_host(name: str, buffers: Any, group: Any, options: Any) -> Any:
    """Run a collective on host copies of the tensors, and copy the results back to the device."""
    notes.change("collectives go through the host")
    copies = tree_map_only(Tensor, lambda each: each.detach().cpu().contiguous(), buffers)
    usual = partial(_operator(name)._op_dk, DispatchKey.CPU)
    work = _work_in(_run_like_nccl(usual, name, copies, group, options))

    def copy_back() -> None:
        """Copy the collective's outputs from the host to the device tensors."""
        with torch.no_grad():  # the first argument has all that a collective writes to
            for tensor, copy in zip(tree_leaves(buffers[0]), tree_leaves(copies[0]), strict=True):
                tensor.copy_(copy)

    if name == "send":
        return work.boxed()
    if name in POINT_TO_POINT:  # to wait now could be a deadlock
        return works.Receiving(work, copy_back).boxed()
    work.wait()
    copy_back()
    return _operator_result(name, buffers[0], works.completed(buffers[0]))


def _operator(name: str) -> Any:
    return getattr(torch.ops.c10d, name).default


def _work_in(result: Any) -> Any:
    """Return the `Work` handle in a c10d operator's result."""
    return dist.Work.unbox(tree_leaves(result)[-1])


def _operator_result(name: str, outputs: Any, work: Any) -> Any:
    """Return `(outputs, work)` if the operator's schema returns both, or else `work`."""
    return (outputs, work.boxed()) if len(_operator(name)._schema.returns) > 1 else work.boxed()
