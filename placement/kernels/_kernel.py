"""Defines `Kernel`, the callable that a `Program` returns for each of its kernels."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from placement._core.render import quoted
from placement._core.source import Loaded, Source
from placement._select.chooser import global_chooser
from placement._select.ids import DeviceId
from placement.kernels import _graph
from placement.kernels._launch import Launcher

Size = int | Sequence[int]  # x first
_DEFAULT_BLOCKS = {1: (256, 1, 1), 2: (16, 16, 1), 3: (8, 8, 4)}
_serial_numbers = itertools.count()


class _Launchers(dict[torch.device, Launcher]):
    """Maps each device to one kernel's launcher."""

    def __init__(self, name: str, load: Callable[[torch.device], Loaded]) -> None:
        self._name, self._load = name, load

    def __missing__(self, device: torch.device) -> Launcher:
        """Load the kernel on `device`, and cache its launcher."""
        self[device] = Launcher(
            self._name, self._load(device), global_chooser.started(device).info()
        )
        return self[device]


class Kernel:
    """One `__global__` function of a `Program`. Calling the object launches the kernel."""

    def __init__(self, name: str, source: Source, load: Callable[[torch.device], Loaded]) -> None:
        """Create a kernel that `load` compiles on first use, and list it for `torch.compile`."""
        self._name, self._launchers = name, _Launchers(name, load)
        # Compiled graphs are cached by their text, so the key must change with the source.
        digest = hashlib.sha256(ascii(source).encode()).hexdigest()[:16]
        self._key = f"{name}-{digest}-{next(_serial_numbers)}"
        _graph.launchers[self._key] = self._launchers

    def __call__(self, *args: Any, grid: Size, block: Size, shared_bytes: int = 0) -> None:
        """Launch `grid` blocks of `block` threads, on the tensors' device and current stream."""
        device = self._device_of(args)
        sizes = (
            *_as_dim3(grid, "grid"),
            *_as_dim3(block, "block"),
            _as_integer(shared_bytes, "shared_bytes"),
        )
        if torch.compiler.is_compiling():
            _graph.launch(self._name, self._key, device, args, sizes)
        else:
            self._launchers[device].launch(args, sizes)

    def prepare(self, global_size: Size, local_size: Size | None = None) -> Callable[..., None]:
        """Return a function that launches at least `global_size` threads on its arguments.

        The grid is rounded up to whole blocks, so the kernel must check its bounds.
        """
        threads = _as_dim3(global_size, "global_size")
        if local_size is None:
            rank = len(global_size) if isinstance(global_size, (tuple, list)) else 1
            return partial(self._launch_in_usual_blocks, threads, _DEFAULT_BLOCKS[rank])
        block = _as_dim3(local_size, "local_size")
        return partial(self.__call__, grid=_grid_covering(threads, block), block=block)

    def max_threads_per_block(self, device: DeviceId) -> int:
        """Return the most threads that a block of this kernel can have on `device`.

        That can be less than the device's own limit, for a kernel that needs many registers.
        """
        return self._launchers[global_chooser.started(device).torch_device].max_threads

    def __deepcopy__(self, memo: Any) -> Kernel:
        """Return this same kernel, so that copies of a model share its compiled code."""
        return self

    def _launch_in_usual_blocks(
        self, threads: tuple[int, ...], block: tuple[int, ...], *args: Any, shared_bytes: int = 0
    ) -> None:
        """Launch `threads` threads, halving the default `block` until the kernel allows it."""
        device = self._device_of(args)
        if torch.compiler.is_compiling():
            most = _graph.kernel_signature(self._key, device)[0]
        else:
            most = self._launchers[device].max_threads
        while math.prod(block) > most:
            block = tuple([max(side // 2, 1) for side in block])
        self(*args, grid=_grid_covering(threads, block), block=block, shared_bytes=shared_bytes)

    def _device_of(self, args: Sequence[Any]) -> torch.device:
        """Return the device of the first tensor among the arguments, or raise TypeError if none."""
        for value in args:
            if isinstance(value, Tensor):
                return value.device
        raise TypeError(f"{self._name} needs a tensor among its arguments, to say where it runs.")


def _grid_covering(threads: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """Return the smallest grid of blocks that has at least `threads` threads on each axis.

    Raise ValueError for a negative thread count or an empty block.
    """
    if any(each < 0 for each in threads) or any(each < 1 for each in block):
        raise ValueError(f"{threads} threads cannot be launched in blocks of {block}.")
    return tuple([(threads[axis] + block[axis] - 1) // block[axis] for axis in range(3)])


def _as_dim3(size: Size, option: str) -> tuple[int, ...]:
    """Return one to three integers as (x, y, z), padded with ones, or raise naming `option`."""
    sides = size if isinstance(size, (tuple, list)) else (size,)
    if not 1 <= len(sides) <= 3:
        raise ValueError(f"{option} has one to three numbers, not {quoted(size)}.")
    return (*[_as_integer(side, option) for side in sides], 1, 1)[:3]


def _as_integer(number: Any, option: str) -> Any:
    """Return `number` as an int or `SymInt`, or raise a TypeError that names `option`."""
    if isinstance(number, (int, torch.SymInt)):
        return number
    if not hasattr(number, "__index__"):
        raise TypeError(f"{option} takes whole numbers, not {quoted(number)}.")
    return operator.index(number)
