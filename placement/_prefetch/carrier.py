"""A `collate_fn` that carries the work of `prefetch` into whichever loader has it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, default_collate

from placement._prefetch import slabs
from placement._prefetch.callers import Caller, calling_loader, is_a_loaders
from placement._prefetch.collation import collate_in_slabs
from placement._prefetch.delivery import deliver
from placement._prefetch.inbox import Inbox
from placement._prefetch.parcels import Parcel
from placement._prefetch.settings import Settings


class Carrier:
    """Passes for the function, and to anyone but a loader it is that function.

    In a worker it sends the batch as a parcel. Its moves are then made in the loop's process.
    """

    def __init__(self, function: Any = None, moves: tuple[Settings, ...] = ()) -> None:
        inbox = Inbox(moves)
        vars(self).update(_function=function, _inbox=inbox, _address=inbox.name)
        vars(self).update(_starter=None, _pool=None)  # a worker's own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_a_loaders(sys._getframe(1)):
            return self._function(*args, **kwargs)
        caller = self._starter or calling_loader() or Caller()
        if not caller.has_workers:
            return deliver(self._function(*args), self._inbox.moves, caller)
        if self._pool is None and slabs.are_possible():
            vars(self).update(_pool=slabs.Pool(caller.prefetch_factor), _starter=caller)
        is_default = self._function is default_collate
        batch = collate_in_slabs(args[0], self._pool) if is_default else self._function(*args)
        return _ToDeliver(Parcel(batch, self._pool, self._address), self._address, caller)

    def __reduce_ex__(self, protocol: object) -> Any:
        """A spawned worker has a stack of its own, so it is told which loader has started it."""
        state = vars(self) | {"_pool": None}
        if (caller := calling_loader()) and caller.has_workers:
            state |= {"_starter": caller, "_inbox": None}
        return Carrier, (), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # the function's would drop the moves
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._function.__class__

    def __eq__(self, other: object) -> bool:
        return bool(self._function == _unpacked(other)[0])

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)


def _unpacked(function: Any) -> tuple[Any, tuple[Settings, ...]]:
    if type(function) is not Carrier:
        return function, ()
    inbox = vars(function)["_inbox"]
    return vars(function)["_function"], inbox.moves if inbox else ()


def carrying(function: Callable[..., Any], settings: Settings) -> Carrier:
    function, moves = _unpacked(function)
    return Carrier(function, (*moves, settings))


def not_carrying(given: Any, settings: Settings) -> Any:
    """Undo `carrying`, for a `collate_fn` that comes back to a stand-in with these settings."""
    function, moves = _unpacked(given)
    if not moves or moves[-1] is not settings:
        return given
    return Carrier(function, moves[:-1]) if moves[:-1] else function


@contextmanager
def sending_parcels(loader: object) -> Iterator[None]:
    """Have workers that start now send parcels: the loader's, or those of one that it wraps."""
    parts = [loader, *vars(loader).values()] if isinstance(loader, DataLoader) else []
    tables = [vars(part) for part in parts if issubclass(type(part), DataLoader)]
    lent = []
    try:
        for table in tables:
            function = table.get("collate_fn")
            if table.get("num_workers") and function and type(function) is not Carrier:
                lent.append((table, function, carrier := Carrier(function)))
                table["collate_fn"] = carrier
        yield
    finally:
        for table, function, carrier in lent:
            if table["collate_fn"] is carrier:
                table["collate_fn"] = function


class _ToDeliver:
    """Unpickling it delivers the parcel's batch."""

    def __init__(self, parcel: Parcel, inbox: int, caller: Caller) -> None:
        self._arguments = parcel, inbox, caller

    def __reduce__(self) -> Any:
        return _on_arrival, self._arguments


def _on_arrival(batch: Any, name: int, caller: Caller) -> Any:
    inbox = Inbox.named(name)
    if inbox is None or isinstance(batch, ExceptionWrapper):
        return batch
    try:
        return deliver(batch, inbox.moves, caller)
    except Exception:  # raised here, it would leave the loader waiting for this batch
        return ExceptionWrapper(where="while prefetch was moving a batch")
