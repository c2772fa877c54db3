"""`prefetch`, whose result stands in for the loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from placement._core.device import Device
from placement._core.render import quoted
from placement._move.options import Options, checked_options
from placement._select.chooser import global_chooser
from placement._select.ids import UNSET, DeviceId, either

_Batch = TypeVar("_Batch")


def prefetch(
    batches: Iterable[_Batch],
    device_id: DeviceId = None,
    *,
    depth: int = 2,
    dtype: torch.dtype | None = None,
    skip_keys: str | Iterable[Any] = (),
    arrays: bool = False,
    keep_dtype: str | Iterable[Any] = (),
    device: DeviceId = UNSET,
) -> _Prefetcher[_Batch]:
    """Yield the same batches on a device, with the next `depth` of them already on their way.

    A `DataLoader`'s workers send small tensors together, and large ones in shared memory that is
    used again, which is many times faster. The loader advances on the caller's thread, and its
    attributes are passed on. The other options are as in `to_device`.
    """
    if isinstance(depth, bool) or not isinstance(depth, int):
        raise TypeError(f"depth is a whole number of batches, not {depth!r}.")
    if depth < 1:
        raise ValueError(f"depth={depth} would fetch nothing ahead. Use 1 or more.")
    if not (hasattr(type(batches), "__iter__") or hasattr(type(batches), "__getitem__")):
        raise TypeError(f"prefetch takes a loader or another iterable, not {quoted(batches)}.")
    device_id = either(device_id, device)
    target = global_chooser.device(device_id)
    options = checked_options(target, dtype, False, skip_keys, keep_dtype, arrays)
    return _Prefetcher(_Request(batches, device_id, depth, options, {}))


class _Request(NamedTuple):
    batches: Any
    device_id: DeviceId
    depth: int
    options: Options
    side_streams: dict[Device, Any]  # one for all epochs, since the allocator caches by stream


class _Prefetcher(Generic[_Batch]):
    """Every attribute is the loader's, to read and to write."""

    __request: _Request

    def __init__(self, request: _Request) -> None:
        vars(self)["_Prefetcher__request"] = request

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(
                f"prefetch has no {name}: its loader is ahead of the loop, so a saved position "
                "would skip batches. To resume exactly, iterate the loader and call to_device."
            )
        if name.startswith(("__", "_Prefetcher")):
            raise AttributeError(f"The result of prefetch has no attribute {name!r}.")
        return getattr(self.__request.batches, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self.__is_the_loaders(name):
            setattr(self.__request.batches, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self.__is_the_loaders(name):
            delattr(self.__request.batches, name)
        else:
            super().__delattr__(name)

    def __is_the_loaders(self, name: str) -> bool:
        """A list or a generator has no room for a new one."""
        batches = self.__request.batches
        return not name.startswith("__") and (
            hasattr(batches, "__dict__") or hasattr(batches, name)
        )

    def __len__(self) -> int:
        return len(self.__request.batches)

    def __bool__(self) -> bool:
        batches = self.__request.batches
        return bool(batches) if hasattr(batches, "__len__") else True

    def __iter__(self) -> Iterator[_Batch]:
        from placement._prefetch.epoch import Ahead, Epoch, one_by_one
        from placement._prefetch.workers import iterate

        batches, device_id, depth, options, side_streams = self.__request
        # Not when it is made, since a program may fork or call `set_device` in between.
        target = global_chooser.destination(device_id)
        target.backend.refuse_if_forked()
        options = checked_options(target, *options)
        source = iterate(batches, depth)
        if not target.streams:
            return Epoch(source, one_by_one(source, target, options))
        if target not in side_streams:
            with target.as_current():
                side_streams[target] = target.streams.Stream(device=target.torch_device)
        return Epoch(source, Ahead(target, options, depth, side_streams[target]).outcomes(source))
