"""Gives `DataLoader(pin_memory=True)` CUDA's result on a device that has no pinned memory.

Pinning copies each batch, so a write to it leaves the data set alone. It also calls a batch's own
`pin_memory` method.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory as pin_batch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from placement._redirect.cuda import pinned
from placement._redirect.cuda.moves import has_streams
from placement._redirect.patches import patch
from placement._redirect.target import target

__tracebackhide__ = True

_PRETENDS = "_placement_pretends_to_pin"


def start() -> None:
    """Patch the loaders' iterators, so that they pin through our stand-in where torch cannot."""
    patch(_BaseDataLoaderIter, "__init__", _start_iterating)
    patch(_BaseDataLoaderIter, "__next__", _next_batch)


class _WithoutPinning:
    """A view of a loader that does not ask for pinned memory."""

    pin_memory, pin_memory_device = False, ""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _start_iterating(start: Any, iterator: Any, loader: Any) -> None:
    """Set up an iterator, and take over its pinning if the device has none."""
    pretends = loader.pin_memory and target.is_available() and not has_streams()
    start(iterator, _WithoutPinning(loader) if pretends else loader)
    setattr(iterator, _PRETENDS, pretends)


def _next_batch(fetch: Any, iterator: Any) -> Any:
    """Return a loader's next batch, as copies that claim to be pinned if we have taken over."""
    batch = fetch(iterator)
    if not getattr(iterator, _PRETENDS, False):
        return batch
    is_a_copy_already = iterator._auto_collation and iterator._collate_fn is default_collate
    with _PinWith(pinned.pretend_pinned if is_a_copy_already else pinned.pin_memory):
        return pin_batch(batch)


class _PinWith(TorchFunctionMode):
    """Replaces `Tensor.pin_memory` in code that is not rewritten, such as torch's own."""

    def __init__(self, pin: Callable[[Tensor], Tensor]) -> None:
        self._pin = pin

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is Tensor.pin_memory:
            return self._pin(arguments[0])
        return function(*arguments, **options or {})
