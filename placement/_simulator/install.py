"""Loads the simulator into torch. torch offers no way to take it out again."""

from __future__ import annotations

import re
import threading
from typing import NamedTuple

import torch
from torch.utils import backend_registration

from placement._core.device import private_use_name
from placement._core.torch_facts import torch_knows
from placement._errors import PlacementError

_MAX_DEVICES = 16
_DEFAULT_MEMORY = 16 * 2**30


class Settings(NamedTuple):
    devices: int = 2
    memory: int | None = None
    keep_parameters: bool = True
    amp_dtype: torch.dtype | None = None


class _State:
    name: str | None = None  # under which it is loaded
    settings: Settings | None = None  # None while it is off
    preferred = False  # whether managers choose it without being asked
    operators: object = None  # registered for as long as this lives


state = _State()
_lock = threading.Lock()


def install(name: str, settings: Settings | None = None) -> None:
    """Load the simulator and turn it on, or change the settings of the one that is loaded."""
    settings = settings or Settings()
    count, memory, keep_parameters, amp_dtype = settings
    if type(count) is not int or not 1 <= count <= _MAX_DEVICES:
        raise ValueError(f"count is a number of devices from 1 to {_MAX_DEVICES}, not {count!r}.")
    if memory is not None and (type(memory) is not int or not 0 < memory < 2**63):
        raise ValueError(f"memory is each device's size in bytes, or None, not {memory!r}.")
    if amp_dtype not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"amp_dtype is torch.float16, torch.bfloat16 or None, not {amp_dtype!r}.")
    with _lock:
        if state.name is None or state.name != name:
            _check_slot(name)
            _load(name)
        torch.ops.placement_sim.configure(count, memory or _DEFAULT_MEMORY, bool(keep_parameters))
        state.settings = settings
    # Autograd's device threads race with the interpreter's exit, and can abort the process.
    torch.autograd.set_multithreading_enabled(False)


def turn_off() -> None:
    """torch then finds no accelerator. Tensors that are left on the devices still work."""
    torch.ops.placement_sim.turn_off()
    state.settings = None


def _device_count() -> int:
    return state.settings.devices if state.settings else 0


def _check_slot(name: str) -> None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 9):
        raise PlacementError(
            f"The simulator needs torch 2.9 or later, and this is torch {torch.__version__}. "
            "Upgrade torch, or test on the `meta` device."
        )
    holder = private_use_name()
    if holder != "privateuseone":
        raise PlacementError(
            f"The simulator cannot be {name!r}: torch has one slot for an outside backend, and "
            f"{holder!r} has it. Use a new process; if a vendor's package takes the slot as torch "
            "loads, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    well_formed = isinstance(name, str) and re.fullmatch(r"[a-z][a-z_]*", name)
    if not well_formed or hasattr(torch, name) or name in ("gpu", "auto") or torch_knows(name):
        raise ValueError(
            f"The simulator cannot be called {name!r}. Choose a lower-case word that torch "
            "doesn't use, such as 'sim', 'musa' or 'neuron'."
        )


def _load(name: str) -> None:
    from placement._simulator import build, device_module, operators

    torch.ops.load_library(str(build.compiled_library()))
    backend_registration.rename_privateuse1_backend(name)
    torch._register_device_module(name, device_module.make_device_module(name, _device_count))
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    state.operators = operators.register()
    state.name = name
