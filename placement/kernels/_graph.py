"""Under `torch.compile`, a launch is one operator. `const` says which tensors it only reads."""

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


def facts(key: str, device: torch.device) -> tuple[int, ...]:
    """The most threads in a block, and then each parameter's use."""
    from placement._move.compiled import live_answer

    return live_answer(_facts, key, device)


def _facts(key: str, device: torch.device) -> tuple[int, ...]:
    _define_the_operator()
    launcher = launchers[key][device]
    return launcher.max_threads, *(use for _, use in launcher.parameters)


def launch(
    name: str, key: str, device: torch.device, args: Sequence[Any], sizes: tuple[int, ...]
) -> None:
    if not _HAS_WRITTEN_LISTS:
        torch.compiler.disable(_outside_the_graph)(key, device, args, sizes)
        return
    uses = facts(key, device)[1:]
    check_count(name, len(uses), args)
    by_use: dict[int, list[Any]] = {BY_VALUE: [], READ: [], WRITTEN: []}
    for position, value in enumerate(args):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"Argument {position + 1} of {name} is a tensor, {NEEDS_A_FUNCTION}."
            )
        if isinstance(value, Tensor) == (uses[position] == BY_VALUE):
            wanted = "a number" if uses[position] == BY_VALUE else "a tensor"
            raise TypeError(f"Argument {position + 1} of {name} takes {wanted}.")
        by_use[uses[position]].append(value)
    torch.ops.placement.launch(key, by_use[BY_VALUE], by_use[READ], by_use[WRITTEN], list(sizes))


def _outside_the_graph(
    key: str, device: torch.device, args: Sequence[Any], sizes: tuple[int, ...]
) -> None:
    launchers[key][device].launch(args, sizes)


def _run(
    key: str, numbers: list[Any], read: list[Tensor], written: list[Tensor], sizes: list[int]
) -> None:
    launcher = launchers[key][(read + written)[0].device]
    by_use = {BY_VALUE: iter(numbers), READ: iter(read), WRITTEN: iter(written)}
    with torch.no_grad():
        launcher.launch([next(by_use[use]) for _, use in launcher.parameters], tuple(sizes))


@cache
def _define_the_operator() -> torch.library.Library:
    library = torch.library.Library("placement", "FRAGMENT")
    library.define(_SCHEMA, tags=[torch.Tag.needs_fixed_stride_order])
    library.impl("launch", _run, "CompositeExplicitAutograd")
    library.impl("launch", lambda *args: None, "Meta")
    return library
