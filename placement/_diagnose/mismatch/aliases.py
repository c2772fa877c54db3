"""Whether one name is the only way to a tensor. Only then can that name be given a moved copy."""

from __future__ import annotations

import gc
import inspect
import itertools
from collections import Counter
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from placement._diagnose.frames import variables
from placement._diagnose.mismatch.suspects import Suspect


class Only(tuple[Any, ...]):
    """The things to ask about. Unlike a plain tuple, it is not counted among their holders."""


_NO_HOLDERS = (Only, Suspect, FrameType)


def shares_its_bytes(tensor: Tensor) -> bool:
    """With NumPy, or with any tensor but the one that it is a view of."""
    with suppress(RuntimeError):
        storage = tensor.untyped_storage()
        is_numpys = not (storage.resizable() or storage.is_shared())
        holders = torch._C._storage_Use_Count(storage._cdata)  # noqa: SLF001
        return is_numpys or holders > 2 + (tensor._base is not None)  # and `storage` itself
    return True


class Aliases:
    def __init__(self, users: list[FrameType], libraries: list[FrameType]) -> None:
        """`libraries` are the frames of the failed call, whose arguments are gone by a next run."""
        self._users, self._libraries = users, libraries

    def are_held_once(self, things: Only) -> bool:
        tensors = Only(each for each in things if issubclass(type(each), Tensor))
        if any(map(shares_its_bytes, tensors)):
            return False
        bases = Only(each._base for each in tensors if each._base is not None)
        counts = self._holders(Only(itertools.chain(things, bases)))
        is_base_held = any(counts[id(each)] for each in bases)
        return not is_base_held and all(counts[id(each)] <= 1 for each in things)

    def _holders(self, things: Only) -> Counter[int]:
        functions = [frame for frame in self._users if frame.f_code.co_flags & inspect.CO_OPTIMIZED]
        counts = Counter(id(value) for frame in functions for value in variables(frame).values())
        passing = {
            id(value)
            for frame in self._libraries
            for value in variables(frame).values()
            if type(value) in (tuple, dict) and not counts[id(value)]
        }
        gc.collect()  # our own walks have left garbage that refers to them
        arguments = tuple(things)  # Python 3.13 lists the call's own tuple among the referrers
        passing.add(id(arguments))
        for holder in gc.get_referrers(*arguments):
            if id(holder) not in passing and not issubclass(type(holder), _NO_HOLDERS):
                counts.update(map(id, gc.get_referents(holder)))
        return counts
