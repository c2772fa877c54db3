"""Sends a batch from a worker: small tensors inside the pickle, and large ones in slabs.

torch gives each storage a new shared-memory file, and a connection to hand it over. That remains
for what is already shared, or is likely the dataset's own and so need be shared only once.
"""

from __future__ import annotations

import ctypes
import io
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._utils import ExceptionWrapper

from placement._prefetch.inbox import Inbox
from placement._prefetch.slabs import Loan, Pool

# Beyond this, copying the bytes about costs more than shared memory does.
SMALL_BYTES = 128 * 2**10
_PIPE_BYTES = 512 * 2**10  # likewise, for the whole pickle
_TRIFLE_BYTES = 2**10
# Each slab or shared storage takes an open file to hand over. The rest go inside the pickle.
MOST_FILES_A_BATCH = 32
# A storage that is shared in torch's way keeps a file open for as long as the dataset keeps it.
_MOST_KEPT_FILES = 128
_Reducer = Callable[[Any], Any]
# Large storages that an earlier batch held, and any of which it held a small part.
_met_before: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_shared_by_us: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_borrowed: ContextVar[list[UntypedStorage]] = ContextVar("borrowed")


class Parcel:
    """Unpickling it gives the batch itself, so the loader never sees one."""

    def __init__(self, batch: object, pool: Pool | None, inbox: int) -> None:
        self._batch, self._pool, self._inbox = batch, pool, inbox

    def __reduce__(self) -> Any:
        """The worker's queue calls this on a thread of its own, beside the next batch's work.

        An error there would be lost, and the loop would wait for ever.
        """
        try:
            with suppress(OSError, RuntimeError):  # shared memory or files have run out
                return self._packed(may_share=True)
            return self._packed(may_share=False)
        except Exception:
            error = ExceptionWrapper(where="while a DataLoader worker was sending its batch")
            return pickle.loads, (pickle.dumps(error),)

    def _packed(self, *, may_share: bool) -> Any:
        pool = self._pool if may_share else None
        packer = _Packer(pool, may_share)
        pickled = packer.pack(self._batch)
        loans = pool.lend(packer.in_slabs) if pool else ([], [])
        return _open, (pickled, self._inbox if pool else None, os.getpid(), *loans)


class _Packer:
    def __init__(self, pool: Pool | None, may_share: bool) -> None:
        self._pool, self._may_share = pool, may_share
        self._sliced: set[UntypedStorage] = set()
        self._copied: list[UntypedStorage] = []
        self._files_left = MOST_FILES_A_BATCH
        self.in_slabs: list[UntypedStorage] = []

    def pack(self, batch: object) -> bytes | int:
        """The pickle, or its place in `in_slabs`."""
        file = io.BytesIO()
        pickler = ForkingPickler(file)
        reducers: Any = pickler.dispatch_table
        self._usual = {kind: reducers[kind] for kind in (Tensor, UntypedStorage)}
        reducers.update({Tensor: self._reduce_tensor, UntypedStorage: self._reduce_storage})
        pickler.dump(batch)
        _met_before.update([*self._sliced, *self._copied])
        if file.tell() <= _PIPE_BYTES or self._pool is None:
            return file.getvalue()
        pickled = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).untyped_storage()
        return self._in_a_slab(self._pool, pickled)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        """The usual way gives the same, but slowly."""
        is_ordinary = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
        if not is_ordinary or tensor.is_nested or tensor.is_quantized:
            return self._usual[Tensor](tensor)
        storage = tensor.untyped_storage()
        if storage.nbytes() > max(2 * tensor.nbytes, _TRIFLE_BYTES):
            self._sliced.add(storage)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor, (storage, tensor.dtype, *layout)

    def _reduce_storage(self, storage: UntypedStorage) -> Any:
        """The pickler comes here once for each storage, so tensors that shared one still do."""
        size, usual = storage.nbytes(), self._usual[UntypedStorage]
        if storage.device.type != "cpu" or size == 0:
            return usual(storage)
        if not self._may_share or (size <= SMALL_BYTES and storage not in _met_before):
            return _inside_the_pickle(storage)
        if self._pool is None:
            return usual(storage)
        if not self._files_left:
            return _inside_the_pickle(storage)
        self._files_left -= 1
        if storage in self._sliced or storage.is_shared():
            return usual(storage)
        if storage in _met_before and len(_shared_by_us) < _MOST_KEPT_FILES:
            _shared_by_us.add(storage)
            return usual(storage)
        self._copied.append(storage)
        return _from_a_slab, (self._in_a_slab(self._pool, storage),)

    def _in_a_slab(self, pool: Pool, storage: UntypedStorage) -> int:
        self.in_slabs.append(pool.slab_with(storage))
        return len(self.in_slabs) - 1


def _inside_the_pickle(storage: UntypedStorage) -> Any:
    return _storage, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)


def _open(
    pickled: bytes | int, name: int | None, worker: int, loans: list[Loan], remembered: list[int]
) -> Any:
    inbox = None if name is None else Inbox.named(name)
    if loans and inbox is None:  # the iterator is gone, and its pinning thread is about to follow
        return None
    storages = inbox.borrow(worker, loans, remembered) if inbox else []
    token = _borrowed.set(storages)
    try:
        if isinstance(pickled, bytes):
            return pickle.loads(pickled)
        storage = storages[pickled]
        return pickle.loads((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
    finally:
        _borrowed.reset(token)


def _tensor(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def _storage(data: bytes) -> UntypedStorage:
    storage = UntypedStorage(len(data))
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _from_a_slab(position: int) -> UntypedStorage:
    return _borrowed.get()[position]
