"""Makes a kernel launch one operator under `torch.compile`. It only reads `const` tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from placement.kernels._launch import NEEDS_A_FUNCTION, Launcher, check_count
from placement.kernels._types import BY_VALUE, READ, WRITTEN

launchers = weakref.WeakValueDictionary[str, Mapping[torch.device, Launcher]]()
_HAS_WRITTEN_LISTS = not torch.__version__.startswith("2.4.")  # in an operator that is compiled
_SCHEMA = (
    "launch(str key, Scalar[] numbers, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes) -> ()"
)


def kernel_signature(key: str, device: torch.device) -> tuple[int, ...]:
    """Return a kernel's most threads per block, followed by how each parameter is passed.

    Under `torch.compile` the answer is a constant, and the graph is compiled again if it changes.
    """
    from placement._move.compiled import live_answer

    return live_answer(_read_signature, key, device)


def _read_signature(key: str, device: torch.device) -> tuple[int, ...]:
    """Return a kernel's most threads per block, followed by how each parameter is passed.

    On first use it loads the kernel on `device`, and registers the operator `placement::launch`.
    """
    _define_the_operator()
    launcher = launchers[key][device]
    return launcher.max_threads, *(use for _, use in launcher.parameters)


def launch(
    name: str, key: str, device: torch.device, args: Sequence[Any], sizes: tuple[int, ...]
) -> None:
    """Launch a kernel from code that `torch.compile` is tracing, as `placement::launch`.

    Raise if the arguments do not fit the parameters, or if a tensor would need a gradient.
    """
    if not _HAS_WRITTEN_LISTS:
        torch.compiler.disable(_launch_eagerly)(key, device, args, sizes)
        return
    uses = kernel_signature(key, device)[1:]
    check_count(name, len(uses), args)
    by_use: dict[int, list[Any]] = {BY_VALUE: [], READ: [], WRITTEN: []}
    for position, value in enumerate(args):
        if torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad:
            raise RuntimeError(
                f"Argument {position + 1} of {name} is a tensor, {NEEDS_A_FUNCTION}."
            )
        if isinstance(value, Tensor) == (uses[position] == BY_VALUE):
            wanted = "a number" if uses[position] == BY_VALUE else "a tensor"
            raise TypeError(f"Argument {position + 1} of {name} takes {wanted}.")
        by_use[uses[position]].append(value)
    torch.ops.placement.launch(key, by_use[BY_VALUE], by_use[READ], by_use[WRITTEN], list(sizes))


def _launch_eagerly(
    key: str, device: torch.device, args: Sequence[Any], sizes: tuple[int, ...]
) -> None:
    launchers[key][device].launch(args, sizes)


def _run_operator(
    key: str, numbers: list[Any], read: list[Tensor], written: list[Tensor], sizes: list[int]
) -> None:
    """Implement `placement::launch`: put the arguments back in order, and launch the kernel."""
    launcher = launchers[key][(read + written)[0].device]
    by_use = {BY_VALUE: iter(numbers), READ: iter(read), WRITTEN: iter(written)}
    with torch.no_grad():
        launcher.launch([next(by_use[use]) for _, use in launcher.parameters], tuple(sizes))


@cache
def _define_the_operator() -> torch.library.Library:
    """Register `placement::launch` with torch, once. The cache keeps its library alive."""
    library = torch.library.Library("placement", "FRAGMENT")
    library.define(_SCHEMA, tags=[torch.Tag.needs_fixed_stride_order])
    library.impl("launch", _run_operator, "CompositeExplicitAutograd")
    library.impl("launch", lambda *args: None, "Meta")
    return library
