"""Gives NCCL's results by way of gloo, for the collectives that gloo lacks or does differently.

A collective is named as its c10d operator is. Its buffers are CPU tensors, the outputs first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work
from torch.utils._pytree import tree_leaves, tree_map_only

# Runs a collective on gloo and waits for it, given its name, buffers, group and options.
Run = Callable[..., None]

POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
# For these NCCL compares only element counts, where gloo would compare shapes.
OF_FLAT_BUFFERS = (
    *("_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)


class Scaling(NamedTuple):
    """What NCCL's AVG or PREMUL_SUM adds to a plain sum."""

    factor: float | None = None
    is_average: bool = False


class Batch(Work):
    """The one handle that NCCL gives for a batch of sends and receives."""

    def __init__(self, handles: list[Any]) -> None:
        super().__init__()
        self._handles = handles

    def wait(self, *timeout: Any, **named: Any) -> bool:
        return all([each.wait(*timeout, **named) for each in self._handles])  # noqa: C419

    def is_completed(self) -> bool:
        return all([each.is_completed() for each in self._handles])  # noqa: C419


def tensors_in(thing: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(thing) if isinstance(leaf, Tensor)]


def is_float8(tensor: Tensor) -> bool:
    """Return True for a tensor of one-byte floats, which gloo does not know."""
    return tensor.itemsize == 1 and tensor.is_floating_point()


def as_gloo_takes(name: str, buffers: Any) -> Any:
    """Return views of a collective's buffers, with the shapes and dtypes that gloo accepts."""

    def view(tensor: Tensor) -> Tensor:
        if "reduce" not in name and is_float8(tensor):
            tensor = tensor.view(torch.uint8)
        return tensor.view(-1) if name in OF_FLAT_BUFFERS and tensor.is_contiguous() else tensor

    return tree_map_only(Tensor, view, buffers)


def before_reducing(scaling: Scaling, name: str, buffers: Any, group: Any, options: Any) -> Any:
    """Return the buffers to give gloo for a reducing collective, with floats already scaled.

    `buffers` holds the outputs and the inputs, or only the tensors to reduce in place.
    """
    if name == "reduce_" and options[1] != group.rank():  # gloo overwrites non-root inputs
        buffers = tree_map_only(Tensor, Tensor.clone, buffers)
    factor = scaling.factor
    if scaling.is_average and not divides_afterwards(scaling, buffers):
        factor = 1 / group.size()  # scale before the sum, as NCCL does, or float16 could overflow
    if factor is None:
        return buffers
    scale = Tensor.mul if len(buffers) > 1 else Tensor.mul_
    return (*buffers[:-1], tree_map_only(Tensor, lambda each: scale(each, factor), buffers[-1]))


def divides_afterwards(scaling: Scaling, buffers: Any) -> bool:
    """Return True for an average of integers, which cannot be scaled before the sum."""
    first = tensors_in(buffers)[0]
    return scaling.is_average and not (first.is_floating_point() or first.is_complex())


def reduce(run: Run, scaling: Scaling, name: str, buffers: Any, group: Any, *options: Any) -> None:
    """Run a reducing collective to its end, adding NCCL's scaled and boolean sums."""
    buffers = before_reducing(scaling, name, buffers, group, options)
    run(name, buffers, group, *options)
    for output in tensors_in(buffers[0]):
        if output.dtype is torch.bool:  # gloo adds them as bytes
            output.view(torch.uint8).clamp_(max=1)
        elif divides_afterwards(scaling, buffers):
            output.div_(group.size(), rounding_mode="trunc")


def all_to_all(run: Run, group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """Run an all-to-all on raw bytes, since NCCL allows uneven sizes and gloo's lists do not.

    Raise if the lists' lengths, dtypes or sizes do not fit.
    """
    if not len(outputs) == len(inputs) == group.size():
        raise ValueError(f"A list of {len(outputs)} tensors cannot serve {group.size()} ranks.")
    if len({tensor.dtype for tensor in (*outputs, *inputs)}) > 1:
        raise TypeError("The tensors of a collective must have one dtype.")
    sizes, sent_sizes = ([tensor.nbytes for tensor in each] for each in (outputs, inputs))
    if sizes[group.rank()] != sent_sizes[group.rank()]:
        raise ValueError("This rank's own place in the output list must have its input's size.")
    sent = torch.cat([tensor.flatten() for tensor in inputs]).view(torch.uint8)
    received = sent.new_empty(sum(sizes))
    run("alltoall_base_", (received, sent), group, sizes, sent_sizes)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view(output.dtype).view(output.shape))


def all_gather(run: Run, group: Any, outputs: list[Tensor], mine: Tensor) -> None:
    """Gather every rank's tensor `mine` into `outputs`. The sizes may differ between ranks."""
    all_to_all(run, group, outputs, [mine] * group.size())
