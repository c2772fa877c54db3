import gc
from multiprocessing import active_children

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from placement import prefetch, to_device
from placement.testing import transfer_counts
from tests.fakes import stacks
from tests.prefetch.loaders import once_the_workers_are_idle
from tests.support import start_simulator


def batches(count):
    return [{"x": torch.full((4,), float(n)), "id": n} for n in range(count)]


def firsts(stream):
    return [batch["x"][0].item() for batch in stream]


@pytest.mark.parametrize("depth", [1, 2, 9])
def test_same_batches_in_the_same_order_each_epoch(depth, device):
    ahead = prefetch(batches(5), device, depth=depth)
    assert len(ahead) == 5 and firsts(ahead) == firsts(ahead) == [0, 1, 2, 3, 4]
    assert {batch["x"].device for batch in ahead} == {device}


def test_on_the_cpu_it_is_a_plain_move():
    source = batches(3)
    assert all(a is b for a, b in zip(prefetch(source), source, strict=True))


def test_options_and_bad_input(sim):
    source = [{"x": torch.ones(1), "y": np.ones(1), "z": torch.ones(1)}]
    (batch,) = prefetch(iter(source), 1, dtype=torch.float16, skip_keys="z", arrays=True)
    assert (batch["x"].dtype, batch["y"].device, batch["z"].is_cpu) == (torch.float16, sim[1], True)
    with pytest.raises(TypeError, match="len"):
        len(prefetch(iter(source)))
    with pytest.raises(ValueError, match="depth=0"):
        prefetch(source, depth=0)
    with pytest.raises(TypeError, match="iterable"):
        prefetch(3)


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_what_the_workers_have_finished_is_under_way_and_the_host_never_waits(
    depth, pin_memory, sim
):
    loader = DataLoader(batches(6), None, num_workers=1, prefetch_factor=6, pin_memory=pin_memory)
    before, epoch = transfer_counts(), once_the_workers_are_idle(prefetch(loader, 0, depth=depth))
    for number, batch in enumerate(epoch):
        assert transfer_counts().up - before.up == min(number + 1 + depth, 6)
        assert (batch["id"], torch.sim.current_stream(0).stream_id) == (number, 0)
    assert transfer_counts().waits == before.waits


@pytest.mark.parametrize("pin_memory", [False, True])
def test_without_workers_the_host_never_waits_either(pin_memory, sim):
    before = transfer_counts()
    arrived = list(prefetch(DataLoader(range(3), pin_memory=pin_memory), 0))
    assert transfer_counts().waits == before.waits
    assert [batch.item() for batch in arrived] == [0, 1, 2]


def test_the_allocator_is_told_of_the_consumers_stream(sim):
    told = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.record_stream.default:
                return told.append(args[1].stream_id)
            return func(*args, **(kwargs or {}))

    loader = DataLoader(batches(3), None, num_workers=1, prefetch_factor=3)
    epoch = once_the_workers_are_idle(prefetch(loader, 0))
    with torch.Stream(sim[0]) as consumer:
        with Log():
            arrived = list(epoch)
        assert firsts(arrived) == [0, 1, 2] and told == [consumer.stream_id] * 2


def test_a_batch_for_which_there_is_no_room_yet_is_moved_in_its_turn(sim):
    gc.collect()
    device, _ = start_simulator(memory=torch.sim.memory_allocated(0) + 2**20)
    loader = DataLoader([torch.full((150_000,), n / 1) for n in range(3)], None, num_workers=1)
    epoch = once_the_workers_are_idle(prefetch(loader, device))
    assert [next(epoch)[0].item() for _ in range(3)] == [0, 1, 2]


def test_a_batch_has_the_autograd_mode_of_its_own_turn(streamed):
    epoch = once_the_workers_are_idle(prefetch(DataLoader(batches(2), None, num_workers=1), 0))
    with torch.inference_mode():
        assert next(epoch)["x"].is_inference()
    assert not next(epoch)["x"].is_inference()


@pytest.mark.parametrize("memory", ["pinned", "pageable"])
def test_a_loader_may_reuse_its_buffer(memory, streamed):
    def reusing():
        buffer = torch.zeros(4, pin_memory=memory == "pinned")
        for number in range(5):
            yield {"x": buffer.fill_(number)}

    assert firsts(prefetch(reusing(), 0)) == [0, 1, 2, 3, 4]


def test_a_loaders_error_comes_after_the_batches_before_it(device):
    def failing():
        yield from batches(3)
        raise OSError("bad file")

    seen = []
    with pytest.raises(OSError, match="bad file"):
        for batch in prefetch(failing(), device):
            seen.append(batch["id"])
    assert seen == [0, 1, 2]


def test_leaving_early_leaves_nothing_behind(sim):
    gc.collect()
    before = torch.sim.memory_allocated(0), set(active_children())
    ahead = prefetch(DataLoader(batches(9), None, num_workers=1), 0)
    for batch in once_the_workers_are_idle(ahead):
        del batch
        break
    assert torch.sim.memory_allocated(0) == before[0] and set(active_children()) <= before[1]


def test_a_seeded_run_is_the_same_with_and_without(streamed):
    def run(wrap):
        torch.manual_seed(0)
        loader = wrap(DataLoader(torch.arange(12.0), batch_size=3, shuffle=True))
        return [(to_device(b, 0) + torch.rand(1).item()).tolist() for _ in "12" for b in loader]

    assert run(lambda loader: prefetch(loader, 0)) == run(lambda loader: loader)


def test_on_xla_it_marks_the_step_between_batches(monkeypatch):
    calls = stacks.tpu_xla(monkeypatch)
    for batch in prefetch(["a", "b"]):
        calls.append(batch)
    assert calls == ["a", "sync 0", "b", "sync 0"]


@pytest.mark.parametrize("in_a_dict", [True, False])
def test_a_loader_may_reuse_a_pinned_array(in_a_dict, streamed):
    def reusing():
        buffer = torch.zeros(4).pin_memory().numpy()
        for number in range(6):
            buffer[...] = number
            yield {"x": buffer} if in_a_dict else buffer

    arrived = prefetch(reusing(), 0, arrays=in_a_dict)
    assert firsts(batch if in_a_dict else {"x": batch} for batch in arrived) == [0, 1, 2, 3, 4, 5]
