"""Redirects CUDA graphs to the recorder in `_stand_ins`, and lets optimizers be captured."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import torch

from placement._redirect.cuda.amp import is_autocast_enabled
from placement._redirect.patches import patch
from placement._redirect.report import notes
from placement._redirect.target import target
from placement._stand_ins.graphs.capturing import surroundings

__tracebackhide__ = True

NAMES = ("CUDAGraph", "graph", "graph_pool_handle", "Graph", "MemPool", "use_mem_pool")


def graph_stand_in(name: str) -> Any:
    """Return the stand-in for `CUDAGraph` or another of `NAMES`.

    Its module loads only now, since it must be rewritten like the program.
    """
    return getattr(import_module("placement._stand_ins.graphs.graph"), name)


def start() -> None:
    """Patch torch to allow capturable optimizers, and make graph capture raise on a lazy device."""
    surroundings.append(_checking_capture)
    _allow_capturable_optimizers()


@contextmanager
def _checking_capture(recorder: object) -> Iterator[None]:
    """Wrap a graph capture: raise on a lazy device, and otherwise note it for the report."""
    if target.backend.has_steps:  # its operators reach a dispatch mode with their writes removed
        target.refuse(
            "A CUDA graph",
            "This device builds graphs by itself, so turn off the program's option for them.",
        )
    notes.change("a CUDA graph is replayed one operator at a time")
    yield


def make_graphed_callables(cuda: ModuleType, /, *arguments: Any, **options: Any) -> Any:
    """Run torch's `make_graphed_callables`, with the module `cuda` in place of `torch.cuda`."""
    patched_torch = ModuleType("torch")
    vars(patched_torch).update(vars(torch), cuda=cuda, is_autocast_enabled=is_autocast_enabled)
    usual: Any = torch.cuda.graphs.make_graphed_callables
    variables = usual.__globals__ | {
        "torch": patched_torch,
        "graph_pool_handle": cuda.graph_pool_handle,
    }
    function = FunctionType(usual.__code__, variables, None, usual.__defaults__)
    function.__kwdefaults__ = usual.__kwdefaults__
    return function(*arguments, **options)


def _allow_capturable_optimizers() -> None:
    """Add the real device to those on which torch allows an optimizer's `capturable=True`."""
    # Each optimizer's module imports this function from torch/optim/optimizer.py.
    name = "_get_capturable_supported_devices"
    usual = getattr(sys.modules["torch.optim.optimizer"], name)
    for home, module in list(sys.modules.items()):
        if home.startswith("torch.optim.") and vars(module).get(name) is usual:
            patch(module, name, _with_the_real_device)


def _with_the_real_device(usual: Any, supports_xla: bool = True) -> list[str]:
    """Return torch's device types for capturable optimizers, plus the real device's."""
    return [*usual(supports_xla), *([target.backend.device_type] if target.is_used else [])]
