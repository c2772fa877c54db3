"""Where a program treats the result of `prefetch` as it would the loader."""

import copy
import gc
import multiprocessing
import os
import pickle
import threading
from collections.abc import Iterator, Sized

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from placement import prefetch, set_device
from tests.prefetch.loaders import loader_of


def corrupt_at_odd_places(index):
    if index % 2:
        raise OSError("corrupt")
    return torch.tensor(index)


def outcomes(batches):
    iterator, seen = iter(batches), []
    while True:
        try:
            seen.append(next(iterator).item())
        except StopIteration:
            return seen
        except (OSError, KeyboardInterrupt) as error:
            seen.append(type(error))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_epoch_goes_on_after_a_bad_sample(workers, device):
    loader = loader_of(corrupt_at_odd_places, length=6, num_workers=workers)
    assert outcomes(prefetch(loader, device)) == [0, OSError, 2, OSError, 4, OSError]


def test_so_it_does_on_the_cpu():
    assert outcomes(prefetch(loader_of(corrupt_at_odd_places), "cpu")) == [0, OSError, 2, OSError]


def test_the_epoch_goes_on_after_ctrl_c(streamed):
    def interrupted(index):
        if index == 1:
            raise KeyboardInterrupt
        return torch.tensor(index)

    loader = loader_of(interrupted, num_workers=0)
    assert outcomes(prefetch(loader, streamed)) == [0, KeyboardInterrupt, 2, 3]


def test_a_batch_that_cannot_be_sent_is_an_error_and_not_a_hang(forking):
    batches = iter(prefetch(loader_of(lambda index: index or threading.Lock(), timeout=60)))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)
    assert list(batches) == [1, 2, 3]


def test_a_write_reaches_the_loader():
    wrapped = prefetch(DataLoader(range(4), batch_size=2))
    wrapped.collate_fn = sum
    assert list(wrapped) == [1, 5]


def test_a_write_that_the_loader_refuses_is_refused():
    with pytest.raises(ValueError, match="should not be set"):
        prefetch(DataLoader(range(4))).batch_size = 2


@pytest.mark.parametrize("make", [list, DataLoader])
@pytest.mark.parametrize("name", ["label", "_batches"])
def test_a_new_attribute_is_read_back_and_deleted(make, name):
    wrapped = prefetch(make([1]))
    setattr(wrapped, name, "mine")
    assert (getattr(wrapped, name), len(copy.copy(wrapped))) == ("mine", 1)
    delattr(wrapped, name)
    assert not hasattr(wrapped, name)


@pytest.mark.parametrize("is_on_the_wrapper", [True, False])
def test_clearing_the_iterator_restarts_persistent_workers(is_on_the_wrapper, forking):
    loader = loader_of(lambda _: os.getpid(), persistent_workers=True)
    wrapped = prefetch(loader)
    before = set(wrapped)
    (wrapped if is_on_the_wrapper else loader)._iterator = None
    assert set(wrapped).isdisjoint(before)


def test_the_iterator_has_the_length_of_the_loaders(device):
    batches = iter(prefetch(DataLoader(range(6), batch_size=2), device))
    assert (len(batches), len(list(batches)), len(batches)) == (3, 3, 3)


def test_the_iterator_can_be_closed(device):
    batches = iter(prefetch((torch.ones(1) for _ in range(9)), device))
    next(batches)
    batches.close()
    assert list(batches) == []


def test_with_no_id_each_epoch_follows_the_default_device(sim):
    wrapped, fixed = prefetch([torch.ones(1)]), prefetch([torch.ones(1)], 0)
    assert [batch.device for batch in wrapped] == [sim[0]]
    set_device(1)
    assert [batch.device for batch in (*wrapped, *fixed)] == [sim[1], sim[0]]


@pytest.mark.parametrize("taken", [0, 1])
def test_workers_end_with_a_dropped_iterator_and_need_no_collection(taken, device):
    before = multiprocessing.active_children()
    batches = iter(prefetch(loader_of(corrupt_at_odd_places), device))
    gc.disable()
    try:
        for _ in range(taken):
            next(batches)
        del batches
        assert set(multiprocessing.active_children()) <= set(before)
    finally:
        gc.enable()


class Subclass(DataLoader):
    made = []

    def __init_subclass__(cls):
        cls.made.append(cls)

    def __del__(self):
        self.dataset.append("closed")


def test_given_a_loader_it_returns_one_and_runs_none_of_its_hooks():
    loader = Subclass([1, 2])
    assert isinstance(prefetch(loader), Subclass)
    gc.collect()
    assert (Subclass.made, loader.dataset) == ([], [1, 2])


def test_it_has_a_length_and_a_next_only_where_the_loader_does():
    sources = [[1], (n for n in [1]), DataLoader([1])]
    for kind in (Sized, Iterator):
        assert [isinstance(prefetch(s), kind) for s in sources] == [
            isinstance(s, kind) for s in sources
        ]
    assert next(prefetch(sources[1])) == 1


def test_its_collate_fn_passes_for_the_loaders(sim, forking):
    wrapped = prefetch(loader := DataLoader(range(4), batch_size=2, num_workers=1))
    assert wrapped.collate_fn == loader.collate_fn
    assert isinstance(wrapped.collate_fn, type(loader.collate_fn))
    assert wrapped.collate_fn([1, 2]).is_cpu
    inner = wrapped.collate_fn
    wrapped.collate_fn = lambda samples: inner(samples) * 2
    assert [batch.tolist() for batch in wrapped] == [[0, 2], [4, 6]]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("make", [list, DataLoader])
def test_a_copy_has_the_same_settings(clone, make, sim):
    (batch,) = clone(prefetch(make([torch.ones(1)]), 1, dtype=torch.half))
    assert (batch.device, batch.dtype) == (sim[1], torch.half)


class Restarting:
    position = 3

    def __iter__(self):
        return self.rewound()

    def __next__(self):
        self.position += 1
        return torch.tensor(self.position)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.position = None

    def rewound(self):
        self.position = 0
        return self


def test_next_does_not_start_it_again_and_return_self_gives_the_stand_in(sim):
    with prefetch(source := Restarting()) as batches:
        assert (next(batches).item(), next(batches.rewound()).device) == (4, sim[0])
    assert source.position is None


def test_several_loaders_at_once_are_refused():
    with pytest.raises(TypeError, match="Call it on each loader"):
        prefetch({"a": [DataLoader([1]), DataLoader([2])]})


def test_lightnings_combined_loader_is_still_one(sim):
    utilities = pytest.importorskip("lightning.pytorch.utilities")
    wrapped = prefetch(utilities.CombinedLoader({"a": DataLoader([1])}))
    assert isinstance(wrapped, utilities.CombinedLoader)
    assert [batch["a"].device for batch, *_ in wrapped] == [sim[0]]


def test_an_array_of_text_rides_along(sim):
    assert next(iter(prefetch([np.array(["a"])]))).tolist() == ["a"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_method_goes_with_a_copy(clone):
    wrapped = prefetch(source := Restarting())
    assert wrapped.rewound == wrapped.rewound
    copied, rewind = clone((wrapped, wrapped.rewound))
    assert (rewind() is copied, copied.position, source.position) == (True, 0, 3)
