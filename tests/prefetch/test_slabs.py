"""Large batches travel in shared memory that is used again, and nothing else may show it."""

import contextlib
import io
import os
import random
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from placement import prefetch
from tests.prefetch.loaders import loader_of
from tests.support import environment, run_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
LENGTH = 2**16  # of float32, which is twice what travels in the pickle


def numbered(index):
    return torch.arange(LENGTH + index * 7919 % 5 * LENGTH // 2, dtype=torch.float32) + index


def even(index):
    return torch.full((LENGTH,), float(index))


def slabs_of(process="self"):
    with open(f"/proc/{process}/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:placement" in line}


def test_a_few_slabs_serve_a_whole_epoch():
    seen = {batch.data_ptr() for batch in prefetch(loader_of(even, length=60))}
    assert len(seen) <= 8


def shared_after_numpy(tensor):
    array = tensor.numpy()
    tensor.share_memory_()
    return lambda: torch.from_numpy(array)


def saved_by_autograd(tensor):
    weight = torch.ones_like(tensor, requires_grad=True)
    product = (weight * tensor).sum()
    return lambda: torch.autograd.grad(product, weight, retain_graph=True)[0]


def held_as(make, read=lambda held: held):
    def hold(tensor):
        held = make(tensor)
        return lambda: read(held)

    return hold


WAYS_TO_HOLD = [
    held_as(lambda tensor: tensor),
    held_as(lambda tensor: tensor.view(-1)[5::3]),
    held_as(lambda tensor: tensor.numpy(), torch.from_numpy),
    held_as(lambda tensor: memoryview(tensor.numpy()), lambda held: torch.tensor(np.array(held))),
    held_as(lambda tensor: tensor.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    held_as(np.from_dlpack, lambda held: torch.tensor(held)),
    shared_after_numpy,
    saved_by_autograd,
]


def twice(sample):
    return [sample, sample * 2]


def in_a_tuple(index):
    return (even(index),)


def joined(samples):
    return [torch.cat(samples), torch.stack([sample[:LENGTH] for sample in samples]), samples[0]]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (numbered, {"collate_fn": twice}),
        (in_a_tuple, {"batch_size": 2, "collate_fn": None, "num_workers": 2}),
        (numbered, {"batch_size": 2, "collate_fn": joined, "persistent_workers": True}),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_batches_that_are_kept_viewed_and_written_at_random_are_the_loaders(make, options, seed):
    def observed(wrap):
        chance, held, seen = random.Random(seed), [], []
        batches = wrap(loader_of(make, length=40, **options))
        for batch in (batch for _ in range(2) for batch in batches):
            for tensor in batch:
                if chance.random() < 0.3:
                    tensor.mul_(chance.random())
                if chance.random() < 0.5:
                    held.append(chance.choice(WAYS_TO_HOLD)(tensor))
            held = [read for read in held if chance.random() < 0.85]
            seen.append([read().double().sum().item() for read in held])
        return seen

    assert observed(prefetch) == observed(lambda loader: loader)


def test_every_batch_may_be_kept_with_few_open_files():
    files = psutil.Process().num_fds()
    kept = list(prefetch(loader_of(even, length=100, timeout=60)))
    assert [batch[-1].item() for batch in kept] == list(range(100))
    assert psutil.Process().num_fds() < files + 10


def test_saving_a_tensor_writes_only_that_tensor():
    def size_saved(tensor):
        torch.save(tensor, file := io.BytesIO())
        return file.tell()

    loader = loader_of(numbered, length=12)
    assert list(map(size_saved, prefetch(loader))) == list(map(size_saved, loader))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_keeps_its_batch():
    batches, (wait, go) = iter(prefetch(loader_of(even, length=30))), os.pipe()
    batch = next(batches)
    if (child := os.fork()) == 0:
        os._exit(int(os.read(wait, 1) and batch.numpy().any()))
    del batch
    for _ in batches:
        pass
    os.write(go, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_a_copy_that_does_not_wait_has_its_own_batch(streamed):
    batches = prefetch(loader_of(even, length=30), "cpu")
    copies = [batch.to(streamed, non_blocking=True) for batch in batches]
    assert [copy[-1].item() for copy in copies] == list(range(30))


def test_two_tensors_over_one_array_have_their_own_lives(forking):
    def collate(samples):
        array = torch.stack(samples).numpy()
        return torch.from_numpy(array), torch.from_numpy(array[0])

    loader = loader_of(even, length=40, batch_size=2, collate_fn=collate)
    kept = [first for _, first in prefetch(loader)]
    assert [first[-1].item() for first in kept] == list(range(0, 40, 2))


def test_a_workers_memory_stays_bounded_while_very_large_batches_vary(forking):
    def make(index):
        return torch.ones((33 + index * 7 % 16) * 2**18), psutil.Process().memory_info().rss

    sizes = [resident for _, resident in prefetch(loader_of(make, length=30))]
    assert max(sizes) - sizes[0] < 14 * 48 * 2**20


def test_memory_stays_bounded_while_shapes_grow(forking):
    before = slabs_of()
    loader = loader_of(lambda index: torch.ones(int(LENGTH * 1.06**index)), length=80)
    assert max(len(slabs_of() - before) for _ in prefetch(loader)) <= 16


def test_slabs_go_with_the_workers_though_the_iterator_stays():
    before, batches = slabs_of(), iter(prefetch(loader_of(even, length=9)))
    assert sum(1 for _ in batches) == 9
    assert slabs_of() <= before


def test_slabs_go_with_a_worker_that_is_killed(forking):
    before = slabs_of()
    loader = loader_of(lambda index: [even(index), os.getpid()], persistent_workers=True)
    (worker,) = {pid for _, pid in prefetch(loader)}
    with contextlib.suppress(RuntimeError):  # torch raises it from a signal handler
        os.kill(worker, signal.SIGKILL)
        psutil.Process(worker).wait(60)
    with pytest.raises(RuntimeError, match="worker"):
        list(prefetch(loader))
    assert slabs_of() <= before


LARGE_BATCHES = """
import numpy as np, torch
from placement import prefetch
torch.multiprocessing.set_start_method("fork")
table = torch.ones(2**20)
def make(index):
    return np.full(2**21, index, np.uint8), torch.full((2**19,), index), table[:2]
loader = torch.utils.data.DataLoader(range(3), None, num_workers=1, collate_fn=make, timeout=60)
print([(int(a[-1]), int(b[-1]), c.tolist()) for a, b, c in prefetch(loader, "cpu")])
"""
EXPECTED = f"{[(index, index, [1.0, 1.0]) for index in range(3)]}\n"
NO_MEMFD = "import ctypes, torch; ctypes.CDLL.memfd_create = lambda *_: -1\n"


def test_without_memfd_batches_travel_as_torch_sends_them():
    assert run_code(NO_MEMFD + LARGE_BATCHES) == EXPECTED


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the worker dies of a bus error, and says so")
@pytest.mark.parametrize("first", ["", NO_MEMFD])
def test_batches_arrive_when_dev_shm_is_full(first):
    small_shm = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m tmpfs /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*small_shm, sys.executable, "-c", first + LARGE_BATCHES]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.stdout == EXPECTED, result.stderr


MANY_LARGE_TENSORS = {
    "stacked": "DataLoader(Made(fresh, 4), 1, **options)",
    "as they are": "DataLoader(Made(fresh, 4), None, **options)",
    "the dataset's own": "DataLoader([fresh(0)] * 6, None, **options)",
    "stacked by a collate_fn": "DataLoader(Made(fresh, 4), 1, collate_fn=own, **options)",
}


@pytest.mark.parametrize("kind", MANY_LARGE_TENSORS)
@pytest.mark.slow
def test_a_batch_may_have_more_large_tensors_than_there_are_files(kind):
    hard = "resource.getrlimit(resource.RLIMIT_NOFILE)[1]" if "collate_fn" in kind else 400
    output = run_code(f"""
        import resource, torch
        from torch.utils.data import DataLoader, default_collate
        from placement import prefetch
        from tests.prefetch.loaders import Made
        torch.multiprocessing.set_start_method("fork")
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, {hard}))
        fresh = lambda _: [torch.full((33_000,), float(n)) for n in range(450)]
        own, options = lambda samples: default_collate(samples), dict(num_workers=1, timeout=60)
        batches = prefetch({MANY_LARGE_TENSORS[kind]})
        print(*{{[t.mean().item() for t in batch] == list(range(450)) for batch in batches}})
    """)
    assert output == "True\n"
