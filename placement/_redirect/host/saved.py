"""Keeps a tensor's side in a checkpoint, in a pickle and on its way to another process.

All still say `cpu`, so that they open under plain Python. The side goes where torch does not look.
"""

from __future__ import annotations

import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import TypedStorage, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from placement._redirect.host.patches import surround
from placement._redirect.host.sides import CARD, HOST, is_hosts_storage, put

__tracebackhide__ = True

_RECORD = ".device_storages"  # in a checkpoint: the names of the card's records, a line each
_TRAILER = b"\nfrom the device"  # after a pickled storage's bytes


class _ThisThread(threading.local):
    is_reading_the_cards = False


_this_thread = _ThisThread()


def is_reading_the_cards() -> bool:
    """Return True while `torch.load` restores a storage that was saved from the card."""
    return _this_thread.is_reading_the_cards


def start() -> None:
    surround(torch.serialization, "_save", _save)
    surround(torch.serialization, "_load", _load)
    torch.serialization.register_package(0, lambda storage: None, _restore)
    surround(TypedStorage, "__reduce__", _reduce)
    surround(torch.storage, "_load_from_bytes", _load_from_bytes)
    ForkingPickler.register(UntypedStorage, _share)


class _Archive:
    """A checkpoint's reader or writer, which learns the card's records as they pass."""

    def __init__(self, archive: Any, of_the_card: set[str]) -> None:
        self._archive, self._of_the_card = archive, of_the_card

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, content: Any, size: int) -> None:
        is_here = isinstance(content, UntypedStorage) and content.device == HOST
        if is_here and not is_hosts_storage(content):
            self._of_the_card.add(name)
        self._archive.write_record(name, content, size)

    def get_storage_from_record(self, name: str, *arguments: Any) -> Any:
        _this_thread.is_reading_the_cards = name in self._of_the_card
        return self._archive.get_storage_from_record(name, *arguments)

    def get_record_offset(self, name: str) -> Any:
        _this_thread.is_reading_the_cards = name in self._of_the_card
        return self._archive.get_record_offset(name)


def _save(save: Any, thing: Any, archive: Any, *arguments: Any, **options: Any) -> None:
    of_the_card: set[str] = set()
    save(thing, _Archive(archive, of_the_card), *arguments, **options)
    if names := "\n".join(sorted(of_the_card)):
        archive.write_record(_RECORD, names, len(names))


def _load(load: Any, archive: Any, *arguments: Any, **options: Any) -> Any:
    names = archive.get_record(_RECORD).decode() if archive.has_record(_RECORD) else ""
    try:
        return load(_Archive(archive, set(names.split())), *arguments, **options)
    finally:
        _this_thread.is_reading_the_cards = False


def _restore(storage: Any, location: str) -> Any:
    if location in ("cpu", "cpu:0"):
        put(getattr(storage, "_untyped_storage", storage), HOST if location == "cpu" else CARD)
        return storage
    return None


def _reduce(reduce: Any, storage: Any) -> Any:
    load, (content,) = reduce(storage)
    untyped = storage._untyped_storage
    is_the_cards = untyped.device == HOST and not is_hosts_storage(untyped)
    return load, (content + _TRAILER if is_the_cards else content,)


def _load_from_bytes(load: Any, content: bytes) -> Any:
    storage = load(content)
    if content.endswith(_TRAILER):
        put(storage._untyped_storage, CARD)
    return storage


def _share(storage: UntypedStorage) -> Any:
    if is_hosts_storage(storage):
        return reduce_storage(storage)
    return _shared_from_the_card, reduce_storage(put(storage, CARD))


def _shared_from_the_card(rebuild: Any, arguments: Any) -> Any:
    return put(rebuild(*arguments), CARD)
