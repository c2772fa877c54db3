"""The real CUDA build of torch over the stand-in runtime: `make test-cuda`.

Copies happen, but kernels are only counted, so what one would write cannot be checked here.
"""

import os
import re

import pytest
import torch
from torch import nn

from placement import (
    DeviceManager,
    DeviceUnavailableError,
    device_manager,
    device_of,
    get_device,
    place,
    prefetch,
    set_device,
    to_device,
)
from placement.testing import simulate
from tests.cuda.driver import alone, calls, cards_with_a_context, failure_in_a_child, show
from tests.cuda.stand_ins import GIB, Card
from tests.prefetch.loaders import once_the_workers_are_idle
from tests.support import CPU, numbers, run, warns_once
from tests.vendors import contract

pytestmark = [pytest.mark.stack, pytest.mark.real_machine]
FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


@alone
def test_the_contract():
    contract.check_answers()
    assert (device_manager.backend, device_manager.info().arch) == ("cuda", "sm_80")


@alone
def test_what_is_copied_whole_arrives():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = weight = model[0].weight
    before = weight.tolist()
    _, batch = to_device((model, {"x": numbers()}), 1)
    assert device_of((model, batch)) == SECOND
    assert model[1].weight is weight
    assert (weight.tolist(), batch["x"].tolist()) == (before, [1, 2, 3])
    assert [each.tolist() for each in prefetch([numbers(1), numbers(2)], 1)] == [[1], [1, 2]]


QUESTIONS = {
    "an index": lambda: get_device(0),
    "a name": lambda: get_device("cuda:1"),
    "the default": get_device,
    "auto": lambda: get_device("auto", min_free_memory="1GiB"),
    "the table": lambda: device_manager._repr_html_(),
    "memory": lambda: device_manager.memory(1),
    "the maker": lambda: device_manager.gpu_vendor,
    "making a prefetcher": lambda: prefetch([numbers()]),
    "a seed": lambda: device_manager.manual_seed(0),
}


@pytest.mark.parametrize("question", QUESTIONS)
@alone
def test_asking_is_safe_before_a_fork(question):
    QUESTIONS[question]()
    assert cards_with_a_context() == []
    assert failure_in_a_child(lambda: to_device(numbers(), "auto")) == ""


@alone
def test_auto_passes_over_a_card_without_kernels_and_is_still_safe():
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    show([Card("Tesla K80", 70 * GIB, (3, 7)), Card(free=GIB)])
    assert get_device("auto") == SECOND
    assert failure_in_a_child(lambda: to_device(numbers(), "auto")) == ""


@alone
def test_a_child_forked_too_late_is_told_why():
    to_device(numbers(), 0)
    assert "forked after its runtime" in failure_in_a_child(lambda: to_device(numbers(), 0))


USES = {
    "a move": lambda: to_device(numbers(), 0).device,
    "auto": lambda: to_device(numbers(), "auto").device,
    "set_device": set_device,
    "@place": lambda: device_of(place(direct=True)(lambda: nn.Linear(1, 1))()),
    "prefetch": lambda: next(iter(prefetch([numbers()]))).device,
    "info": lambda: device_manager.info().device,
}


@pytest.mark.parametrize("use", USES)
@alone
def test_cards_that_cuda_cannot_start_are_a_broken_backend(use):
    show([Card(), Card()], runtime_sees=0)
    assert get_device(0) == FIRST
    with warns_once("on the CPU, because cuda is broken.*cannot start.*doctor"):
        assert USES[use]() == get_device(0) == CPU
    assert device_manager.available_devices == []


@pytest.mark.parametrize("nvml_based_check", ["0", "1"])
@pytest.mark.parametrize(("backend", "device_id"), [(None, "cuda:0"), ("cuda", 0)])
@alone
def test_a_name_or_a_required_backend_that_cannot_start_raises(
    backend, device_id, nvml_based_check
):
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = nvml_based_check
    show([Card()], runtime_sees=0)
    with pytest.raises(DeviceUnavailableError, match="cannot start"):
        DeviceManager(backend=backend).move_tensor_to_device(numbers(), device_id)


@alone
def test_the_runtimes_count_wins_where_it_is_lower():
    show([Card(), Card()], runtime_sees=1)
    with pytest.raises(DeviceUnavailableError, match="has 1 device"):
        to_device(numbers(), 1)
    assert to_device(numbers(), "auto").device == FIRST


@pytest.mark.parametrize(
    ("error", "remedy"), [("802", "fabricmanager"), ("803", "compat"), ("999", "nvidia.uvm")]
)
def test_the_doctor_says_what_would_let_cuda_start(error, remedy):
    report = run("-m", "placement", "doctor", status=1, hide=False, STAND_IN_RUNTIME_ERROR=error)
    assert re.search(rf"cuda    broken .*cannot start.*\n.*remedy: .*{remedy}", report)


def small_tensors():
    return [numbers(1 + n % 7) for n in range(528)]


def leave_early():
    loader = torch.utils.data.DataLoader([small_tensors()] * 5, None, num_workers=1)
    for _ in once_the_workers_are_idle(prefetch(loader, 1)):
        break


CALLS = {
    "a tensor": lambda: to_device(numbers(), 1),
    "a packed upload": lambda: to_device(small_tensors(), 1),
    "without waiting": lambda: to_device(small_tensors(), 1, non_blocking=True),
    "a packed download": lambda: to_device([t.to(SECOND) for t in small_tensors()], "cpu"),
    "a model": lambda: to_device(to_device(nn.Linear(2, 2), 1), 1, dtype=torch.half),
    "@place": place(1, direct=True)(lambda: nn.Linear(2, 2)),
    "prefetch": lambda: list(prefetch([small_tensors(), numbers()] * 3, 1)),
    "leaving prefetch": leave_early,
    "set_device": lambda: (set_device(1), to_device(small_tensors())),
    "synchronize": lambda: device_manager.synchronize(1),
    "empty_cache": lambda: (to_device(numbers(), 1), device_manager.empty_cache()),
    "facts": lambda: (to_device(numbers(), 1), device_manager.info(0), device_manager.memory(0)),
}


@pytest.mark.parametrize("call", CALLS)
@alone
def test_no_call_touches_a_card_other_than_its_own(call):
    CALLS[call]()
    assert cards_with_a_context() == [1]


@alone
def test_528_tensors_take_one_copy_each_way():
    to_device(to_device(small_tensors(), 1), "cpu")
    assert (calls("upload"), calls("download")) == (1, 1)


@pytest.mark.parametrize(
    ("driver", "visible", "free"),
    [
        (13000, "MIG-b,MIG-a", [5, 9]),
        (13000, "MIG-b,GPU-1111", [5, 70]),
        (13000, "GPU-1111,MIG-a", [70, 9]),
        (13000, None, [9, 5, 70]),
        (12060, "MIG-b,MIG-a", [5]),
        (12060, None, [9]),
    ],
)
@alone
def test_mig_follows_the_driver(driver, visible, free):
    slices = (Card("1g.10gb", 9 * GIB, uuid="MIG-a"), Card("1g.10gb", 5 * GIB, uuid="MIG-b"))
    show([Card(slices=slices), Card(free=70 * GIB)], runtime_sees=len(free), driver=driver)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    torch.version.cuda = f"{driver // 1000}.0"  # a build that this driver runs
    assert [device_manager.memory(n)[0] / GIB for n in device_manager.available_devices] == free
    assert failure_in_a_child(lambda: to_device(numbers(), len(free) - 1)) == ""


@alone
def test_a_forked_child_may_choose_its_own_card():
    def in_the_child():
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        assert device_manager.memory(0)[0] == 79 * GIB

    assert device_manager.memory(0)[0] == 70 * GIB
    assert failure_in_a_child(in_the_child) == ""


@alone
def test_the_simulator_beside_a_card_starts_no_context():
    device = simulate()[0]
    there = to_device(small_tensors(), device)
    pinned = [torch.empty(2, pin_memory=True), there[0].to("cpu", non_blocking=True)]
    assert all(tensor.is_pinned() for tensor in pinned)
    assert to_device(there, "cpu")[1].tolist() == [1, 2]
    assert cards_with_a_context() == []


@alone
def test_a_card_still_works_beside_the_simulator():
    before = numbers().pin_memory()
    simulate()
    for source in (before, numbers().pin_memory()):
        assert to_device(source, "cuda:1", non_blocking=True).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "cards", [[Card(), Card("Tesla T4", capability=(7, 5))], [Card("Orin", free=None)]]
)
@pytest.mark.parametrize(
    "use", [lambda: get_device("auto"), lambda: to_device(numbers(), 1).device], ids=["auto", "1"]
)
@alone
def test_what_needs_the_runtime_to_choose_falls_to_the_cpu_too(use, cards):
    show(cards * 2, runtime_sees=0)
    with warns_once("cannot start"):
        assert use() == CPU


@alone
def test_a_question_that_needs_the_runtime_gets_no_raw_error():
    show([Card(), Card("Tesla T4", capability=(7, 5))], runtime_sees=0)
    with warns_once("cannot start"):
        assert device_manager.gpu_vendor.name == "Unknown"
