"""Loads the simulator as torch's PrivateUse1 backend. It cannot be unloaded.

A child process does this as `import torch` ends, perhaps in the middle of importing one of our own
modules. So the simulator imports, from outside its folder, only modules that import no torch.
"""

from __future__ import annotations

import re
import threading
from contextlib import suppress
from functools import cache

import torch
from torch.utils import backend_registration

from placement._errors import PlacementError
from placement._simulator.settings import Settings, state
from placement._simulator.system import check_system

_lock = threading.Lock()


def install(name: str, settings: Settings | None = None) -> None:
    """Load the simulator as the device type `name`, if it is not yet, and apply `settings`.

    This turns off autograd's multithreading. Raise if the simulator cannot run under that name.
    """
    settings = settings or Settings()
    with _lock:
        if state.is_cuda:
            raise PlacementError(
                f"The simulator cannot be {name!r} or take new settings: it stands in for CUDA in "
                "this process. Use the device 'cuda', and the options of `placement simulate`."
            )
        if state.name is None or state.name != name:
            check_system()
            check_version()
            _check_slot(name)
            _load(name)
        cards, keep = list(range(settings.devices)), bool(settings.keep_parameters)
        torch.ops.placement_sim.configure(cards, settings.capacity, keep)
        state.settings = settings
    # Autograd's device threads race with the interpreter's exit, and can abort the process.
    torch.autograd.set_multithreading_enabled(False)


def turn_off() -> None:
    """Make torch find no accelerator. Tensors that are left on the simulated devices still work."""
    torch.ops.placement_sim.turn_off()
    state.settings = None


def check_version() -> None:
    """Raise PlacementError if torch is too old for the simulator."""
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 9):
        raise PlacementError(
            f"The simulator needs torch 2.9 or later, and this is torch {torch.__version__}. "
            "Upgrade torch, or test on the `meta` device."
        )


def _device_count() -> int:
    return state.settings.devices if state.settings else 0


def _check_slot(name: str) -> None:
    """Raise unless torch's PrivateUse1 slot is free and `name` is a valid, unused device name."""
    holder = torch._C._get_privateuse1_backend_name()
    if holder != "privateuseone":
        raise PlacementError(
            f"The simulator cannot be {name!r}: torch has one slot for an outside backend, and "
            f"{holder!r} has it. Use a new process; if a vendor's package takes the slot as torch "
            "loads, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    well_formed = isinstance(name, str) and re.fullmatch(r"[a-z][a-z_]*", name)
    if not well_formed or hasattr(torch, name) or name in ("gpu", "auto") or _is_a_device(name):
        raise ValueError(
            f"The simulator cannot be called {name!r}. Choose a lower-case word that torch "
            "doesn't use, such as 'sim', 'musa' or 'neuron'."
        )


def _is_a_device(name: str) -> bool:
    """Return True if torch already accepts `name` as a device."""
    with suppress(RuntimeError):
        return bool(torch.device(name))
    return False


def _load(name: str) -> None:
    """Load the compiled simulator, and register it with torch as the device type `name`."""
    from placement._simulator import device_module, native, operators

    native.load()
    native.call("be_an_outside_backend")
    backend_registration.rename_privateuse1_backend(name)
    torch._register_device_module(name, device_module.make_device_module(name, _device_count))
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    operators.register("PrivateUse1")
    _skip_autograd_by_default()
    if torch.distributed.is_available():
        from placement._simulator import collectives

        collectives.register("PrivateUse1", "CPU", collectives.Backend())
    state.name = name


@cache
def _skip_autograd_by_default() -> torch.library.Library:
    """Let operators with no derivative, such as collectives, run on torch 2.9, as they do later.

    That lasts as long as the result does.
    """
    library = torch.library.Library("_", "IMPL")
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):
        library.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    return library
