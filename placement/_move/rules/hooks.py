"""Finds the containers that a module shares with its hooks, which must move in place.

A hook that filled the old container would leave `forward` reading stale features from the copy.
"""

from __future__ import annotations

import dis
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module

from placement._errors import warn_once
from placement._walk.contents import Contents
from placement._walk.graph import Graph
from placement._walk.paths import Paths
from placement._walk.type_info import RECORD, TYPES

_MODULE_TABLES = [name for name in Module.__annotations__ if name.endswith("_hooks")]
_GLOBAL_TABLES = [f"_global{name}" for name in _MODULE_TABLES]
_TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)

# Which module has taken which container where: keyed by their ids, and the device.
_takers: weakref.WeakValueDictionary[tuple[int, int, torch.device], Module]
_takers = weakref.WeakValueDictionary()


class SharedContainers:
    def __init__(self, walk: Graph, *, is_owned: bool) -> None:
        self._walk = walk
        keys = walk.objects.keys() - walk.in_place - walk.leaves.keys()
        mutable = {key for key in keys if not TYPES[type(walk.objects[key])].is_rebuilt}
        named = named_by(hooks_in(walk)) & mutable if mutable else set()
        if named and not is_owned:  # what is passed beside a module is the caller's
            named &= walk.below(map(id, walk.modules))
        self._keys = list(named)

    def in_place(self, device: torch.device | None, paths: Paths) -> list[int]:
        """The ids of those that no other module is using on another accelerator."""
        walk = self._walk
        taken = {
            key: where
            for key, taker, where in (list(_takers) if self._keys else ())
            if taker not in walk.links and device not in (None, where)
            if key in self._keys and self._holds_tensors_on(key, where)
        }
        for key, where in taken.items():
            path = paths.of(walk.objects[key])
            warn_once(
                ("taken", path),
                f"{path} is shared with a module on {where}, so this module gets a copy, which its "
                "hook does not see. Give each module a container and a hook of its own.",
            )
        self._keys = [key for key in self._keys if key not in taken]
        return self._keys

    def note_taken_to(self, device: torch.device | None) -> None:
        walk = self._walk
        if device is None or not self._keys:
            return
        for entry in list(_takers):
            if entry[1] in walk.links:
                _takers.pop(entry, None)
        for key in self._keys if device.type != "cpu" else ():
            if (owner := walk.owner_of(walk.objects[key])) is not None:
                _takers[key, id(owner), device] = owner

    def _holds_tensors_on(self, key: int, device: torch.device) -> bool:
        leaves = self._walk.leaves
        return any(
            leaves[k].tensor.device == device for k in self._walk.below([key]) if k in leaves
        )


def hooks_in(walk: Graph) -> Iterator[Any]:
    tables = [vars(torch_module).get(name) for name in _GLOBAL_TABLES]
    tables += (vars(module).get(name) for module in walk.modules for name in _MODULE_TABLES)
    weights = (found.tensor for found in walk.leaves.values() if found.is_registered)
    tables += (getattr(weight, name) for weight in weights for name in _TENSOR_TABLES)
    for table in filter(None, tables):
        yield from table.values()


def named_by(hooks: Iterable[Any]) -> set[int]:
    """The ids of what these name. Wrappers around one are seen through, but modules never are."""
    callables, seen, found = list(hooks), set(), set[int]()
    for each in callables:
        if id(each) in seen or issubclass(type(each), (Module, type)):
            continue
        seen.add(id(each))
        if isinstance(each, _METHODS):
            named = []
            callables += [each.__self__, getattr(each, "__func__", None)]
        elif isinstance(each, partial):
            named = [*each.args, *each.keywords.values()]
            callables.append(each.func)
        elif isinstance(each, FunctionType):
            named = _variables(each)
        elif TYPES[type(each)].kind == RECORD and TYPES[type(each)].container:
            named = [each]
        else:
            named = [each, *Contents(each).values]
            callables += [type(each).__call__] if callable(each) else []
        if TYPES[type(each)].has_dict and "__wrapped__" in vars(each):
            callables.append(vars(each)["__wrapped__"])
        found.update(id(thing.__self__ if type(thing) in _METHODS else thing) for thing in named)
    return found


def _variables(function: FunctionType) -> list[object]:
    # Not inspect.getclosurevars: it takes attribute names for globals, misses those in a
    # comprehension, and fails on an empty cell.
    named = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            named.append(cell.cell_contents)
    return named + [function.__globals__.get(name) for name in _global_names(function.__code__)]


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names.union(*inner))
