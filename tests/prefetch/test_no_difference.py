"""Loops that would notice a loader that runs ahead. Each is run with and without `prefetch`."""

import inspect
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from placement import prefetch, to_device
from tests.prefetch.loaders import Made, once_the_workers_are_idle

LOOPS = []


def loop(function):
    LOOPS.append(function)
    return function


@loop
def a_generator_taken_in_pieces(wrap, device):
    stream = wrap(torch.tensor(n) for n in range(12))
    return [batch.item() for _ in range(4) for batch in islice(stream, 3)]


@loop
def a_refilled_list(wrap, device):
    def refilling():
        ids = []
        for number in range(4):
            ids[:] = [number]
            yield torch.ones(1), ids

    return [ids[0] for _, ids in wrap(refilling())]


@loop
def a_refilled_device_buffer(wrap, device):
    buffer = torch.empty(8, device=device)
    return [batch[0].item() for batch in wrap(buffer.fill_(n) for n in range(4))]


@loop
def a_list_that_the_loop_changes(wrap, device):
    source, seen = [torch.zeros(1) for _ in range(4)], []
    for number, batch in enumerate(wrap(source)):
        seen.append(batch.item())
        source[(number + 1) % 4].numpy()[0] = number + 1
    return seen


@loop
def a_pinned_buffer_that_the_loop_overwrites(wrap, device):
    buffer, kept = torch.zeros(4).pin_memory(), []
    for batch in wrap([buffer] * 3):
        buffer += 1
        kept.append(batch)
    return [batch[0].item() for batch in kept]


@loop
def a_dataset_that_shares_the_loops_generator(wrap, device):
    loader = DataLoader(Made(lambda _: torch.rand(()), 5))
    return [(batch.item(), torch.rand(()).item()) for batch in wrap(loader)]


@loop
def a_sampler_that_learns_from_the_loop(wrap, device):
    seen = []
    sampler = (len(seen) for _ in range(9))
    for batch in wrap(DataLoader(range(9), sampler=sampler, num_workers=1)):
        seen.append(batch.item())
    return seen


def drawn(_):
    return random.random()


@loop
def epochs_that_are_left_early(wrap, device):
    options = {"generator": torch.Generator().manual_seed(0), "persistent_workers": True}
    loader = wrap(DataLoader(Made(drawn, 8), shuffle=True, num_workers=2, **options))
    return [batch.item() for _ in range(3) for batch in islice(loader, 2)]


class Uneven(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return iter(range(10 * worker, 10 * worker + 1 + 4 * worker))


@loop
def workers_that_end_at_different_times(wrap, device):
    return [batch.item() for batch in wrap(DataLoader(Uneven(), num_workers=2))]


class Moving:
    """The loop that `prefetch` replaces."""

    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __iter__(self):
        return map(lambda batch: to_device(batch, self.device), self.loader)  # noqa: C417


@pytest.mark.parametrize("run", LOOPS)
def test_the_loop_sees_the_same(run, streamed):
    def seen(wrap):
        torch.manual_seed(0)
        return run(lambda loader: wrap(loader, streamed), streamed)

    assert seen(prefetch) == seen(Moving)


def test_a_write_to_a_shared_dataset_reaches_a_batch_that_was_already_sent(streamed):
    rows = torch.zeros(3, 2**16).share_memory_()
    loader = DataLoader(rows, None, num_workers=1, prefetch_factor=3)
    seen = []
    for batch in once_the_workers_are_idle(prefetch(loader, streamed)):
        seen.append(batch[0].item())
        rows += 1
    assert seen == [0, 1, 2]


class Resumable:
    position = 0

    def __iter__(self):
        while self.position < 10:
            self.position += 1
            yield torch.tensor([self.position - 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stateful(**options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    seeded = torch.Generator().manual_seed(0)
    return loaders.StatefulDataLoader(range(10), shuffle=True, generator=seeded, **options)


@pytest.mark.parametrize("make", [Resumable, stateful, lambda: stateful(num_workers=2)])
@pytest.mark.parametrize("is_on_the_wrapper", [False, True])
def test_a_saved_position_resumes_exactly(make, is_on_the_wrapper, streamed):
    def pair():
        wrapped = prefetch(loader := make(), streamed)
        return wrapped, wrapped if is_on_the_wrapper else loader

    wrapped, holder = pair()
    seen = [batch.item() for batch in islice(wrapped, 3)]
    saved = holder.state_dict()
    wrapped, holder = pair()
    holder.load_state_dict(saved)
    assert seen + [batch.item() for batch in wrapped] == [batch.item() for batch in make()]


def test_a_protocol_finds_the_position_only_where_there_is_one():
    found = [inspect.getattr_static(prefetch(x), "state_dict", None) for x in (Resumable(), [])]
    assert list(map(bool, found)) == [True, False]


class Counted:
    calls = 0

    def to(self, device):
        Counted.calls += 1
        return self


def test_a_batchs_own_to_waits_its_turn(streamed, monkeypatch):
    monkeypatch.setattr(Counted, "calls", 0)
    loader = DataLoader([Counted()] * 3, None, num_workers=1, prefetch_factor=3)
    epoch = once_the_workers_are_idle(prefetch(loader, streamed))
    assert [Counted.calls for _ in epoch] == [1, 2, 3]
