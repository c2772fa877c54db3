"""Gives the host and the emulated GPU a random generator each.

torch's default generator is the GPU's, since compiled code uses it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from placement._redirect.host.sides import GPU, HOST, mark_side, own_storage
from placement._redirect.patches import patch

__tracebackhide__ = True

# Without a salt, one seed would give the host and the GPU the same numbers, so that noise drawn on
# one could equal data drawn on the other.
_GPU_SALT = 0x9E3779B9
_GPU_STATE = "_placement_cards_state"
_TAKING_A_GENERATOR = frozenset(
    """rand randn randint randperm normal bernoulli bernoulli_ multinomial poisson binomial uniform_
    normal_ random_ exponential_ geometric_ cauchy_ log_normal_ kaiming_uniform_ _standard_gamma
    _sample_dirichlet""".split()  # noqa: SIM905
)
RANDOM = _TAKING_A_GENERATOR | frozenset(
    """rand_like randn_like randint_like dropout dropout_ dropout1d dropout2d dropout3d
    native_dropout alpha_dropout alpha_dropout_ feature_dropout feature_dropout_
    feature_alpha_dropout feature_alpha_dropout_ rrelu rrelu_ gumbel_softmax lstm gru rnn_tanh
    rnn_relu scaled_dot_product_attention multi_head_attention_forward svd_lowrank pca_lowrank
    lobpcg fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices""".split()  # noqa: SIM905
)


def _salted(seed: int) -> int:
    """Convert between the program's seed and the emulated GPU's, in either direction.

    The sign is kept, so torch accepts and refuses the same seeds.
    """
    return int(seed) ^ _GPU_SALT


class GpuGenerator(torch.Generator):
    """The generator that `torch.Generator("cuda")` gives on the emulated GPU."""

    device = GPU

    def manual_seed(self, seed: int) -> GpuGenerator:
        """Seed with a salted value, so that the host draws other numbers from the same seed."""
        super().manual_seed(_salted(seed))
        return self

    def initial_seed(self) -> int:
        """Return the seed as the program gave it, without the salt that `manual_seed` adds."""
        return _salted(super().initial_seed())

    def seed(self) -> int:
        """Reseed at random, and return the seed with which `manual_seed` would repeat the draws."""
        return _salted(super().seed())

    def get_state(self) -> Any:
        return mark_side(super().get_state(), HOST)

    def clone_state(self) -> Any:
        """Return a new generator with the same state."""
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: object) -> Any:
        return GpuGenerator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        """Pickle as a plain `torch.Generator` with the same state."""
        return torch.Generator().set_state(self.get_state()).__reduce__()


class _GpuDefaultGenerator:
    """The emulated GPU's default generator, which is torch's own with salted seeds."""

    def manual_seed(self, seed: int) -> _GpuDefaultGenerator:
        """Seed torch's default generator with a salted value, so that the host's draws differ."""
        torch._C.default_generator.manual_seed(_salted(seed))
        return self

    def initial_seed(self) -> int:
        """Return the seed as the program gave it, without the salt that `manual_seed` adds."""
        return _salted(torch._C.default_generator.initial_seed())

    def get_state(self) -> Any:
        return mark_side(torch._C.default_generator.get_state(), HOST)

    def set_state(self, state: Tensor) -> None:
        torch._C.default_generator.set_state(state)


class _ThisThread(threading.local):
    gpu_state: Tensor | None = None  # while torch's default generator holds the host's
    host_draws = 0


host_generator, gpu_generator = torch.Generator(), _GpuDefaultGenerator()
_swap_lock, _this_thread = threading.RLock(), _ThisThread()


def start() -> None:
    """Give the host its own generator, and patch torch's seeding to cover the emulated GPU too.

    The host's becomes `torch.default_generator`, and torch's own is reseeded as the GPU's.
    """
    host_generator.set_state(gpu_generator.get_state())
    gpu_generator.manual_seed(host_generator.initial_seed())
    for name, ours in _FOR_BOTH_SIDES.items():
        patch(torch.random, name, ours)
    vars(torch.random)["default_generator"] = host_generator
    for name in ("default_generator", *_FOR_BOTH_SIDES):
        setattr(torch, name, getattr(torch.random, name))
    torch.jit._builtins._register_builtin(torch.manual_seed, "aten::manual_seed")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_swap_lock._at_fork_reinit)  # type: ignore[attr-defined]


def _seed_both(seed_the_host: Any, *arguments: Any, **options: Any) -> Any:
    """Seed the host's generator, and the emulated GPU's from the same seed."""
    result = seed_the_host(*arguments, **options)
    gpu_generator.manual_seed(host_generator.initial_seed())
    return result


def _get_both_states(get: Any) -> Any:
    """Return the host's random state, with the emulated GPU's attached to its storage.

    torch/utils/checkpoint.py saves only this state, and must draw the same numbers when it
    recomputes.
    """
    state = mark_side(get(), HOST)
    setattr(own_storage(state), _GPU_STATE, gpu_generator.get_state())
    return state


def _set_both_states(set_: Any, new_state: Tensor) -> None:
    """Restore the host's random state, and the emulated GPU's if that is attached to it."""
    set_(new_state)
    if (gpu_state := getattr(own_storage(new_state), _GPU_STATE, None)) is not None:
        gpu_generator.set_state(gpu_state)


_FOR_BOTH_SIDES: dict[str, Callable[..., Any]] = {
    "manual_seed": _seed_both,
    "seed": _seed_both,
    "get_rng_state": _get_both_states,
    "set_rng_state": _set_both_states,
}


def is_random(function: Any) -> bool:
    """Return True if this torch function, operator or name is one that may draw random numbers."""
    return _name_of(function) in RANDOM


def _name_of(function: Any) -> str:
    """Return a function's or operator's name, without any overload suffix."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    return name.partition(".")[0]


def draw_on_the_host(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a random function with the host's generator, unless it is given another.

    The generator is passed as an argument where possible, since that is thread-safe.
    """
    given = options.get("generator")
    if given is not None and given is not torch._C.default_generator:
        return function(*arguments, **options)
    _this_thread.host_draws += 1
    is_being_traced = torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
    # Some functions take no generator for a meta tensor.
    is_plain = all(isinstance(x, _PLAIN) and not getattr(x, "is_meta", False) for x in arguments)
    if is_plain and function.__name__ in _TAKING_A_GENERATOR and not is_being_traced:
        return function(*arguments, **{**options, "generator": host_generator})
    with using_generator_of(HOST):
        return function(*arguments, **options)


_PLAIN = (Tensor, int, float, tuple, list)


def count_of_host_draws() -> int:
    """Return how many random functions this thread has called with the host's generator."""
    return _this_thread.host_draws


@contextmanager
def using_generator_of(side: torch.device) -> Iterator[None]:
    """Keep the host's or the emulated GPU's state in torch's default generator during the block."""
    if (side is HOST) == (_this_thread.gpu_state is not None):
        yield
        return
    with _swap_lock:
        _swap_states()
        try:
            yield
        finally:
            _swap_states()


def _swap_states() -> None:
    """Put the host's state into torch's default generator in place of the GPU's, or the reverse."""
    default = torch._C.default_generator
    if _this_thread.gpu_state is None:
        _this_thread.gpu_state = default.get_state()
        default.set_state(host_generator.get_state())
    else:
        host_generator.set_state(default.get_state())
        default.set_state(_this_thread.gpu_state)
        _this_thread.gpu_state = None
