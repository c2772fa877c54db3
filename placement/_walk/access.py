"""Reads, writes and copies objects underneath their own methods.

Going round `__init__`, `__getattr__` and `__setattr__` is what lets one mechanism serve frozen
dataclasses, attribute dictionaries and subclasses with constructors of their own.
"""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Iterable
from functools import _lru_cache_wrapper, lru_cache
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

from placement._walk.type_info import (
    MAPPINGS,
    STORAGE_NOTES,
    TYPES,
    DictItems,
    DictValues,
    TypeInfo,
)

# How a holder reaches a part.
ITEM = 0
ATTRIBUTE = 1
SLOT = 2
MANAGED = 3  # through torch's own tables, which a rebuild never writes to


def attributes(holder: object) -> dict[str, Any]:
    found: dict[str, Any] = object.__getattribute__(holder, "__dict__")
    return found


def items(holder: Any, info: TypeInfo) -> Iterable[tuple[Any, Any]]:
    base = info.container
    found: Iterable[tuple[Any, Any]]
    if base in MAPPINGS:
        found = base.items(holder)
    else:
        found = holder if base is DictItems else enumerate(values(holder, info))
    return found


def values(holder: Any, info: TypeInfo) -> Iterable[Any]:
    base = info.container
    found: Iterable[Any]
    if base in MAPPINGS:
        found = base.values(holder)
    elif base is DictItems:
        found = (value for _, value in holder)
    else:
        found = holder if base is DictValues else base.__iter__(holder)  # in an OrderedDict's order
    return found


def field_names(holder: object) -> tuple[str, ...]:
    """The names of a named tuple's items."""
    cls = type(holder)
    if not issubclass(cls, tuple):
        return ()
    return tuple(getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ()))


def filled_slots(holder: object, info: TypeInfo) -> list[tuple[str, Any]]:
    found = []
    for name, member in info.slots.items():
        try:  # noqa: SIM105 (a batch's hot loop)
            found.append((name, member.__get__(holder)))
        except AttributeError:
            pass
    return found


def fields(holder: object) -> dict[str, Any]:
    """Its attributes and slots."""
    info = TYPES[type(holder)]
    return {**(attributes(holder) if info.has_dict else {}), **dict(filled_slots(holder, info))}


def referent(reference: Any) -> object:
    if type(reference) is _lru_cache_wrapper:
        method = vars(reference).get("__wrapped__")
        return method.__self__ if type(method) is MethodType else None
    if type(reference) is MethodType:
        return reference.__self__
    return reference() if reference.__callback__ is None else None


def write(holder: Any, how: int, key: Any, old: object, new: object) -> None:
    if how == ATTRIBUTE:
        attributes(holder)[key] = new
        return
    info = TYPES[type(holder)]
    if how == SLOT:
        info.slots[key].__set__(holder, new)
    elif info.container is set:
        set.discard(holder, old)
        set.add(holder, new)
    else:
        info.container.__setitem__(holder, key, new)


def is_copyable(cls: type) -> bool:
    """Whether all its state is in items, attributes and slots, and none in C."""
    if TYPES[cls].container or issubclass(cls, SimpleNamespace):
        return True
    try:
        object.__new__(cls)
    except TypeError:
        return False
    return True


def shallow_copy(original: Any) -> Any:
    cls = type(original)
    if cls is dict or cls is list:
        return original.copy()
    info = TYPES[cls]
    base = info.container
    if issubclass(cls, BaseException):
        clone = cls.__new__(cls, *original.args)
    elif base is None:
        try:
            clone = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
        except TypeError:  # it has state in C, which only its own protocol can copy
            return _copied_by_protocol(original)
    elif info.is_immutable:
        return with_items(original, {})
    else:
        clone = base.__new__(cls)
        if base in MAPPINGS:
            for key, value in base.items(original):
                base.__setitem__(clone, key, value)
        elif base is deque:
            deque.__init__(clone, deque.__iter__(original), original.maxlen)
        else:
            base.__init__(clone, base.__iter__(original))
    return _with_state_of(original, clone, info)


def with_items(original: Any, changed: dict[Any, Any]) -> Any:
    """Make an immutable object again, with new items at the keys or positions in `changed`."""
    cls = type(original)
    if cls is weakref.ref:
        return weakref.ref(changed[None])
    if cls is MethodType:
        return MethodType(original.__func__, changed[None])
    if cls is _lru_cache_wrapper:  # empty, since its answers came from the old tensors
        return lru_cache(**original.cache_parameters())(with_items(original.__wrapped__, changed))
    info = TYPES[cls]
    pairs = [(key, changed.get(key, value)) for key, value in items(original, info)]
    if cls is MappingProxyType:
        return MappingProxyType(dict(pairs))
    members = [value for _, value in pairs]
    if info.container is DictValues:
        return dict(pairs).values()
    if info.container is DictItems:
        return dict(pairs).items()
    try:
        clone = info.container.__new__(cls, members)
    except TypeError:  # a struct sequence, such as the result of torch.max
        return cls(members)
    return _with_state_of(original, clone, info)


def _with_state_of(original: Any, clone: Any, info: TypeInfo) -> Any:
    if info.has_dict:
        state = attributes(original)
        if state is original:  # `self.__dict__ = self`
            object.__setattr__(clone, "__dict__", clone)
        else:
            attributes(clone).update(state)
        if info.is_passed_over:
            _detach_from_original(attributes(clone))
    for name, value in filled_slots(original, info) if info.slots else ():
        # Such slots extend `__dict__` (pydantic's extra fields), so a copy needs its own.
        is_bookkeeping = name.endswith("__") and type(value) in (dict, set)
        info.slots[name].__set__(clone, value.copy() if is_bookkeeping else value)
    return clone


def _detach_from_original(state: dict[str, Any]) -> None:
    """Do for a copy what the `.to` that we passed over would have done."""
    for name, value in list(state.items()):
        if name in STORAGE_NOTES:
            del state[name]
        elif type(value) is dict:  # its items live there, so adding one would change the original
            state[name] = value.copy()


def _copied_by_protocol(original: Any) -> Any:
    clone = copy.copy(original)
    if clone is original:
        raise TypeError(
            f"A {type(original).__name__} cannot be copied, so its tensors cannot be moved "
            "without changing it. Name it in skip_keys=, or move its tensors yourself."
        )
    return clone
