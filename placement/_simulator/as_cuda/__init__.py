"""Makes the simulator torch's own `cuda` device type, for the rest of the process.

It replaces what lies under `torch.cuda`, whose own Python then runs unchanged. Much of that is
private to torch, so `check.py` tries the result before any program relies on it.
"""

from __future__ import annotations

import torch

from placement._core.mode_calls import remember_originals
from placement._errors import PlacementError, first_cause
from placement._simulator.install import check_version
from placement._simulator.settings import Settings, state


def install(settings: Settings) -> None:
    """Load the simulator as torch's `cuda` device type, and turn off autograd's multithreading.

    This cannot be undone. Raise PlacementError if it is loaded already, or cannot patch this torch.
    """
    check_version()
    if state.name:
        raise PlacementError(f"The simulator is {state.name!r} already, in this process.")
    from placement._simulator import native

    native.load()
    try:
        _take_cudas_place(settings)
    except Exception as error:
        raise cannot_stand_in(first_cause(error)) from error
    state.name, state.settings = "cuda", settings
    # Autograd's device threads race with the interpreter's exit, and can abort the process.
    torch.autograd.set_multithreading_enabled(False)


def cannot_stand_in(cause: str) -> PlacementError:
    """Return the error for a version of torch whose internals the simulator cannot patch."""
    return PlacementError(
        f"The simulator cannot stand in for CUDA under torch {torch.__version__}, whose private "
        f"parts are not as it expects ({cause}). Use a CPU or CUDA build of torch from 2.9 to "
        "2.14, or leave out `--as cuda`."
    )


def _take_cudas_place(settings: Settings) -> None:
    """Replace CUDA's runtime, kernels, streams, storages and NCCL with the simulator's."""
    from placement._simulator import native
    from placement._simulator.as_cuda import (
        data_parallel,
        kernels,
        limits,
        runtime,
        storages,
        streams,
    )

    remember_originals()  # for the function mode that captures graphs
    native.call("be_cuda")
    limits.install()  # first, since it removes each CUDA function, and the others add theirs back
    runtime.install(settings)
    for part in (kernels, streams, storages, data_parallel):
        part.install()
    if torch.distributed.is_available():
        from placement._simulator.as_cuda import nccl

        nccl.install()
