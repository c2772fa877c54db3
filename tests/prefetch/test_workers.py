"""What `prefetch` brings from a loader's workers, held against the loader itself."""

import collections
import dataclasses
import gc
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from placement import prefetch, where
from tests.prefetch.loaders import as_it_is, loader_of
from tests.support import Box, run_code

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    boxes: torch.Tensor
    name: str


class Pixels(torch.Tensor):
    pass


def odd_batch(index):
    base, large = torch.arange(24.0).reshape(4, 6) + index, torch.arange(2.0**17)
    tensors = [base, base, base.t(), base[1:, ::2], base.view(torch.int32), large[5:9], large]
    tensors += [torch.ones(0, 3), torch.tensor(True), torch.ones(2, dtype=torch.bfloat16)]
    tensors += [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))]
    tensors += [torch.ones(2).as_subclass(Pixels), torch.ones(1).expand(3)]
    tensors += [torch.full((20000,), float(n)) for n in range(9)]
    others = [Pair(base[0], "a"), Record(base[1], "b"), Box(x=torch.ones(1)), np.arange(3)]
    return {"tensors": tensors, "others": others, "sparse": torch.eye(2).to_sparse()}


def description(batch):
    tensors = batch["tensors"]
    places = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return {
        "tensors": [
            (type(t), t.dtype, t.stride(), t.storage_offset(), t.requires_grad, t.tolist())
            for t in tensors
        ],
        "storages": [
            (places.index(p), t.untyped_storage().nbytes())
            for p, t in zip(places, tensors, strict=True)
        ],
        "same object": tensors[0] is tensors[1],
        "types": list(map(type, batch["others"])),
        "rows": list(where(batch)),
        "sparse": batch["sparse"].to_dense().tolist(),
    }


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_the_batches_are_the_loaders_own_in_every_way(method):
    ours = prefetch(loader_of(odd_batch, multiprocessing_context=method))
    assert list(map(description, ours)) == list(map(description, loader_of(odd_batch)))


def sample(index):
    image = torch.arange(24.0).reshape(2, 4, 3).permute(2, 0, 1) + index
    return {"image": image, "array": np.ones(2), "large": torch.ones(2**16), "id": index}


def test_the_default_collation_gives_the_same():
    def described(batches):
        return [[(t.stride(), t.dtype, t.tolist()) for t in batch.values()] for batch in batches]

    loader = loader_of(sample, batch_size=2, collate_fn=None)
    assert described(prefetch(loader)) == described(loader)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_there_are_never_too_many_open_files(batch_size, forking):
    output = run_code(f"""
        import resource, torch
        from placement import prefetch
        torch.multiprocessing.set_start_method("fork")
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        class Samples(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return [torch.ones(30) for _ in range(600)]
        loader = torch.utils.data.DataLoader(Samples(), {batch_size}, num_workers=1, timeout=60)
        print(*set(map(len, list(prefetch(loader)))))
    """)
    assert output == "600\n"


def draws(index):
    return torch.tensor([index, random.random(), torch.rand(()), float(os.getenv("MARK", 0))])


def mark(worker):
    os.environ["MARK"] = str(worker + 1)


@pytest.mark.parametrize("persistent", [False, True])
def test_seeds_epochs_and_worker_init_fn_are_the_same(persistent):
    def epochs(wrap):
        torch.manual_seed(0)
        sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
        options = {"sampler": sampler, "worker_init_fn": mark, "persistent_workers": persistent}
        loader, seen = loader_of(draws, num_workers=2, **options), []
        for epoch in range(3):
            wrap(loader).sampler.set_epoch(epoch)
            seen += [batch.tolist() for batch in wrap(loader)]
        return seen, torch.rand(1).item()

    assert epochs(prefetch) == epochs(as_it_is)


def process_id(index):
    return os.getpid()


def ends_soon(worker):
    """Where the collector takes the loader, torch kills the worker, and does not wait for it."""
    for child in multiprocessing.active_children():
        if child.pid == worker:
            child.join(30)
    return worker not in [child.pid for child in multiprocessing.active_children()]


class CollatingItself(DataLoader):
    def __init__(self, *args, **options):
        super().__init__(*args, **options | {"collate_fn": self.collate})
        self.epochs = 0

    def collate(self, batch):
        return batch

    def _get_iterator(self):
        self.epochs += 1
        return super()._get_iterator()


@pytest.mark.parametrize("kind", [DataLoader, CollatingItself])
def test_persistent_workers_last_as_long_as_their_loader(kind):
    loader = loader_of(process_id, kind, persistent_workers=True)
    (worker,) = {*prefetch(loader), *prefetch(loader)}
    del loader
    gc.collect()
    assert ends_soon(worker)


def test_a_loaders_own_running_workers_are_used():
    loader = loader_of(process_id, persistent_workers=True)
    assert set(loader) == set(prefetch(loader))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_loader_changes_only_as_its_own_epoch_would_change_it(persistent):
    def changed(wrap):
        loader = loader_of(draws, persistent_workers=persistent)
        before = dict(vars(loader))
        list(wrap(loader))
        return [name for name, value in vars(loader).items() if value is not before[name]]

    assert changed(prefetch) == changed(as_it_is)


def test_a_subclass_keeps_its_own_count():
    loader = loader_of(draws, CollatingItself)
    list(prefetch(loader)), list(prefetch(loader))
    assert loader.epochs == 2


def test_a_loader_with_its_own_iter_is_iterated_itself():
    class Own(DataLoader):
        def __iter__(self):
            return (id(self) for _ in super().__iter__())

    loader = loader_of(draws, Own)
    assert next(iter(prefetch(loader))) == id(loader)


def failing(index):
    return torch.ones(1) * (1 / (2 - index))


def test_a_workers_error_comes_in_its_turn():
    batches = iter(prefetch(loader_of(failing)))
    assert [next(batches).item(), next(batches).item()] == [0.5, 1]
    with pytest.raises(ZeroDivisionError, match="DataLoader worker"):
        next(batches)


def test_an_iterable_dataset_ends(forking):
    class Counting(IterableDataset):
        def __iter__(self):
            return map(torch.tensor, range(5))

    loader = DataLoader(Counting(), batch_size=2, num_workers=1)
    assert [batch.tolist() for batch in prefetch(loader)] == [[0, 1], [2, 3], [4]]


def test_pin_memory_reaches_the_tensors(streamed):
    (batch, *_) = prefetch(loader_of(sample, pin_memory=True), streamed, skip_keys="image")
    assert batch["image"].is_pinned()
    assert batch["large"].device == streamed


def test_graphs_from_pygs_loader_come_without_files():
    loaders = pytest.importorskip("torch_geometric.loader")
    from torch_geometric.data import Data

    graphs = [Data(x=torch.randn(3, 2), edge_index=torch.tensor([[0], [n]])) for n in range(3)]
    loader = loaders.DataLoader(graphs, batch_size=3, num_workers=1)
    (ours,), (theirs,) = prefetch(loader), loader
    assert type(ours) is type(theirs)
    assert ours[2].edge_index.equal(theirs[2].edge_index)
    assert not ours.x.is_shared()


def test_attributes_are_passed_on():
    loader = DataLoader(range(6), batch_size=2)
    ahead = prefetch(loader)
    assert (ahead.dataset, ahead.sampler, ahead.batch_size) == (range(6), loader.sampler, 2)


def test_rows_of_a_small_dataset_do_not_each_bring_a_copy_of_it():
    rows = list(prefetch(DataLoader(torch.randn(200, 32), batch_size=None, num_workers=1)))
    assert len({row.untyped_storage().data_ptr() for row in rows}) <= 2


def test_persistent_workers_end_with_an_owner_whose_methods_they_run(forking):
    class Trainer:
        def __init__(self):
            self.loader = loader_of(process_id, persistent_workers=True, worker_init_fn=self.seed)

        def seed(self, worker):
            pass

    (worker,) = set(prefetch(Trainer().loader))
    gc.collect()
    assert ends_soon(worker)


def test_a_subclass_may_forward_attributes_and_use_its_collate_fn(forking):
    class Shifting:
        def __call__(self, index):
            return index + self.shift

    class Forwarding(DataLoader):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def _get_iterator(self):
            self.collate_fn.shift = 100
            return iter([self.collate_fn(-1), *super()._get_iterator()])

    loader = loader_of(int, Forwarding, collate_fn=Shifting())
    assert list(prefetch(loader)) == [99, 100, 101, 102, 103]


def test_the_loader_may_be_iterated_itself_in_between(forking):
    class Counting(IterableDataset):
        def __iter__(self):
            return iter(range(2))

    loader = DataLoader(Counting(), batch_size=None, num_workers=1, persistent_workers=True)
    assert [*prefetch(loader), *loader, *prefetch(loader)] == [0, 1] * 3
