"""Runs a `DataLoader`'s workers through a twin of it, whose batches travel as parcels."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils import collate

from placement._prefetch.parcels import SMALL_BYTES, Parcel
from placement._walk.type_info import TYPES

_Batch = TypeVar("_Batch")
# By the loader's id, since `for batch in prefetch(loader)` is written anew for each epoch.
_persistent_workers: dict[int, Any] = {}


def iterate(batches: Iterable[_Batch]) -> Iterator[_Batch]:
    """Like `iter`."""
    running = _persistent_workers.get(id(batches))
    if not (isinstance(batches, DataLoader) and _can_have_a_twin(batches)):
        if running is not None:  # the loader has started its own since
            _persistent_workers[id(batches)] = None
        return iter(batches)
    lent: dict[str, _Lent] = {"collate_fn": _Sender(batches.collate_fn)}
    if batches.worker_init_fn is not None:
        lent["worker_init_fn"] = _Lent(batches.worker_init_fn)
    twin = object.__new__(type(batches))
    vars(twin).update(vars(batches), **lent, _iterator=running)
    iterator: Iterator[_Batch] = iter(twin)
    if twin._iterator is not None:
        for function in lent.values():
            function.let_go()
        if id(batches) not in _persistent_workers:
            weakref.finalize(batches, _persistent_workers.pop, id(batches))
        _persistent_workers[id(batches)] = twin._iterator
    # What a subclass notes as it starts an epoch, it would have noted on the loader itself.
    vars(batches).update({k: v for k, v in vars(twin).items() if k not in (*lent, "_iterator")})
    return iterator


def _can_have_a_twin(loader: DataLoader[Any]) -> bool:
    kind = type(loader)
    if kind.__iter__ is not DataLoader.__iter__ or hasattr(kind, "__del__") or TYPES[kind].slots:
        return False
    return loader.num_workers > 0 and loader._iterator is None


class _Lent:
    """Stands in for one of the loader's functions, attributes and all."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        vars(self).update(_function=function, _main_process=os.getpid())

    def __call__(self, argument: Any) -> Any:
        return self._function(argument)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle asks before there is a function
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    def let_go(self) -> None:
        """It may be a method of the loader's owner, which our workers must not keep alive."""
        with suppress(TypeError):
            vars(self)["_function"] = weakref.proxy(self._function)


class _Sender(_Lent):
    def __call__(self, samples: Any) -> Any:
        if os.getpid() == self._main_process:
            return self._function(samples)
        return Parcel((_collate if self._function is default_collate else self._function)(samples))


def _collate(samples: Any) -> Any:
    """`default_collate` would open a shared-memory file for even the smallest result."""
    return collate.collate(
        samples, collate_fn_map={**collate.default_collate_fn_map, Tensor: _stack}
    )


def _stack(tensors: list[Tensor], *, collate_fn_map: Any) -> Any:
    first, usual = tensors[0], collate.default_collate_fn_map[Tensor]
    is_ordinary = type(first) is Tensor and first.layout is torch.strided and not first.is_nested
    is_small = is_ordinary and not first.is_quantized and first.nbytes * len(tensors) <= SMALL_BYTES
    if not is_small or usual is not collate.collate_tensor_fn:
        return usual(tensors, collate_fn_map=collate_fn_map)
    return torch.stack(tensors, out=first.new_empty((len(tensors), *first.shape)))
