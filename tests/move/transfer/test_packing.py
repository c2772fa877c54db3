import random
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placement import device_manager, device_of, to_device
from placement._move.transfer import packing
from placement._select.chooser import global_chooser
from tests.move.data_cases import graph
from tests.support import start_simulator, transfers_during

DTYPES = (torch.float32, torch.int64, torch.bool)


def small_tensors(count=528):
    return [(torch.randn(1 + n % 9, 3) * 9).to(DTYPES[n % 3]) for n in range(count)]


def all_equal(these, those):
    return all(a.cpu().equal(b) for a, b in zip(these, those, strict=True))


@pytest.mark.parametrize("non_blocking", [False, True])
def test_528_tensors_take_one_copy_each_way(non_blocking, sim):
    batch = small_tensors()
    there, up = transfers_during(lambda: to_device(batch, 1, non_blocking=non_blocking))
    back, down = transfers_during(lambda: to_device(there, "cpu", non_blocking=non_blocking))
    assert (up.up, up.waits, down.down, down.waits) == (1, 0 if non_blocking else 1, 1, 1)
    assert device_of(there) == sim[1] and all(map(torch.equal, back, batch))
    assert not any(tensor.is_pinned() for tensor in back)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_528_tensors_come_back_as_they_went(non_blocking, streamed):
    batch = small_tensors()
    there = to_device(batch, streamed, non_blocking=non_blocking)
    assert device_of(there) == streamed
    assert all_equal(there, batch)
    assert all_equal(to_device(there, "cpu", non_blocking=non_blocking), batch)


def test_other_libraries_batches_are_packed_but_not_what_is_behind_a_users_to(sim):
    class Own(list):
        def to(self, device):
            return Own(tensor.to(device) for tensor in self)

    items = {str(n): tensor for n, tensor in enumerate(small_tensors())}
    batches = [pytest.importorskip("tensordict").TensorDict(items), [graph() for _ in range(64)]]
    batches.append(Own(small_tensors(70)))
    assert [transfers_during(lambda b=b: to_device(b, 0))[1].up for b in batches] == [1, 1, 70]


def test_results_are_what_tensor_to_gives(streamed):
    base = torch.randn(2, 3, 4, 5)
    odd = [base.contiguous(memory_format=torch.channels_last), base[0, 0].t(), base[..., ::2]]
    odd += [
        base[0, 0, 0].expand(3, 5),
        torch.tensor(3.0),
        torch.randn(3, dtype=torch.cfloat).conj(),
    ]
    source = odd + small_tensors(70)
    for device, dtype in ((streamed, None), ("cpu", torch.float16)):
        expected = [t.to(device, dtype if t.is_floating_point() else None) for t in source]
        source, counts = transfers_during(lambda: to_device(source, device, dtype=dtype))  # noqa: B023
        assert counts is None or counts.up + counts.down == 1
        for ours, theirs in zip(source, expected, strict=True):
            assert ours.equal(theirs) and (ours.stride(), ours.dtype) == (
                theirs.stride(),
                theirs.dtype,
            )
            assert ours.untyped_storage().nbytes() == ours.nbytes and ours._base is None


def test_changing_one_result_does_not_upset_anothers_autograd(streamed):
    first, second, *_ = to_device([torch.ones(2) for _ in range(70)], 0)
    weight = torch.ones(2, device=streamed, requires_grad=True)
    loss = (first * weight).sum()
    second.add_(1)
    loss.backward()
    assert weight.grad.tolist() == first.tolist() == [1, 1]


def test_the_buffer_is_split_by_a_batched_operation(streamed):
    if not global_chooser.device(streamed).packs:
        pytest.skip("nothing is packed on this backend")
    operations = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.append(str(func))
            return func(*args, **(kwargs or {}))

    batch = small_tensors()
    with Log():
        to_device(batch, streamed)
    assert sum("copy" in name or "clone" in name for name in operations) == 2 * len(DTYPES) + 1


def test_unusual_tensors_and_small_batches_go_the_plain_way(sim):
    class Pixels(torch.Tensor):
        pass

    unusual = [
        torch.ones(2, requires_grad=True),
        torch.ones(2**18),
        torch.ones(2).as_subclass(Pixels),
    ]
    moved, counts = transfers_during(lambda: to_device(unusual + small_tensors(70), 0))
    assert counts.up == 4 and moved[0].grad_fn and type(moved[2]) is Pixels
    assert transfers_during(lambda: to_device(small_tensors(4), 0))[1].up == 4


def test_nothing_is_packed_while_capturing_or_under_vmap(sim, monkeypatch):
    mapped = torch.vmap(lambda row: sum(to_device([row + n for n in range(70)], 0)))
    assert mapped(torch.zeros(2, 1)).tolist() == [[2415], [2415]]
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: True, raising=False)
    assert transfers_during(lambda: to_device(small_tensors(70), 0))[1].up == 70


def test_a_batch_that_only_just_fits_still_moves_both_ways(sim):
    batch = small_tensors(80)
    start_simulator(memory=torch.sim.memory_allocated(1) + sum(t.nbytes for t in batch))
    there, counts = transfers_during(lambda: to_device(batch, 1))
    assert counts.up == 80 and all_equal(to_device(there, "cpu"), batch)


def test_staging_is_never_reused_early(streamed):
    large = [torch.randn(2**13) for _ in range(1100)]
    assert all_equal(to_device(to_device(large, 0), "cpu"), large)

    sent = {}

    def send(number):
        streams = torch.get_device_module(streamed)
        with streams.stream(streams.Stream(streamed)), torch.inference_mode(number % 2 == 0):
            for round_ in range(10):
                batch = [torch.full((4,), number * 100.0 + round_) for _ in range(70)]
                sent[number, round_] = batch, to_device(batch, 0, non_blocking=True)

    threads = [threading.Thread(target=send, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    device_manager.synchronize(streamed)
    assert len(sent) == 60 and all(all_equal(there, batch) for batch, there in sent.values())


@pytest.mark.parametrize("non_blocking", [False, True])
def test_pinned_sources_are_read_in_the_streams_order(non_blocking, streamed):
    there = [torch.full((2,), float(n), device=streamed) for n in range(70)]
    unfinished = [torch.zeros(2).pin_memory().copy_(t, non_blocking=True) for t in there]
    assert all(map(torch.equal, to_device(unfinished, 0, non_blocking=non_blocking), there))


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_layouts_gives_what_tensor_to_gives(seed, streamed):
    layouts = [
        lambda n: torch.randn(n),
        lambda n: torch.randn(n, 4),
        lambda n: torch.randn(n, 1),
        lambda n: torch.randn(n, 8)[:, :4],
        lambda n: torch.randn(n, 8)[:1, :n],
        lambda n: torch.randn(4, n).t(),
        lambda n: torch.randn(2 * n)[::2],
        lambda n: torch.randn(n, 1, 2, 2).to(memory_format=torch.channels_last),
        lambda n: torch.randn(n, 3, 2, 2).to(memory_format=torch.channels_last),
        lambda n: torch.randn(n, dtype=torch.complex128).conj(),
        lambda n: torch.randn(n, dtype=torch.cfloat).conj().imag,
        lambda n: torch.randint(9, (n, 3), dtype=torch.int8),
        lambda n: torch.tensor(float(n)),
    ]
    choose = random.Random(seed)
    chosen = choose.sample(layouts, 4)
    source = [choose.choice(chosen)(choose.randint(1, 5)) for _ in range(150)]
    for device in (streamed, "cpu"):
        moved, expected = to_device(source, device), [tensor.to(device) for tensor in source]
        assert [t.stride() for t in moved] == [t.stride() for t in expected]
        assert all_equal(moved, [tensor.cpu() for tensor in expected])
        source = moved


def test_100_tensors_are_packed(sim):
    assert transfers_during(lambda: to_device(small_tensors(100), 0))[1].up == 1


def test_autocast_has_no_say(streamed):
    with torch.autocast("cpu", torch.bfloat16):
        moved = to_device([torch.ones(3).half() for _ in range(100)], streamed)
    assert {tensor.dtype for tensor in moved} == {torch.float16}


def test_nothing_is_packed_between_two_devices(sim):
    there = to_device(small_tensors(100), 0)
    assert transfers_during(lambda: to_device(there, 1))[1].across == 100


def test_a_dtype_that_cannot_be_joined_goes_alone(sim):
    batch = [*small_tensors(100), torch.ones(2, dtype=torch.float8_e4m3fn)]
    assert transfers_during(lambda: to_device(batch, 1))[1].up == 2


def test_nothing_is_packed_from_a_device_that_does_not_pack(sim, monkeypatch):
    there = to_device(small_tensors(100), 1)
    monkeypatch.setattr(global_chooser.device(1), "packs", False)
    assert transfers_during(lambda: to_device(there, "cpu"))[1].down == 100


def test_an_older_torch_with_no_batched_clone_gives_the_same(sim, monkeypatch):
    monkeypatch.setattr(packing, "_foreach_clone", None)
    batch = small_tensors()
    assert all_equal(to_device(batch, 1), batch)


def test_uploads_beyond_the_bound_on_pinned_memory_still_arrive(sim):
    batch = [torch.full((2**13,), float(number)) for number in range(1024)]
    moved = to_device(batch, 1, dtype=torch.float64, non_blocking=True)
    assert all_equal(moved, [tensor.double() for tensor in batch])
