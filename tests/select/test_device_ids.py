import threading
import warnings

import numpy as np
import pytest
import torch

from placement import (
    DeviceManager,
    DeviceUnavailableError,
    DLDeviceType,
    PlacementWarning,
    device_manager,
    get_device,
    place,
    set_device,
    to_device,
)
from placement.vendors import Vendor
from tests.fakes import stacks
from tests.support import CPU, numbers, warns_once

PORTABLE = [None, "gpu", 0, "0", "gpu:0", " GPU:0 ", np.int64(0), "auto"]
THE_CPU = [-1, "-1", "cpu", "cpu:0", " CPU", CPU, torch.device("cpu", 0), torch.ones(1), (1, 0)]


@pytest.mark.parametrize("device_id", PORTABLE + THE_CPU, ids=repr)
def test_with_no_accelerator_these_mean_the_cpu(device_id):
    assert get_device(device_id) == CPU


def test_with_accelerators(sim):
    assert {get_device(device_id) for device_id in [*PORTABLE[:-1], "sim"]} == {sim[0]}
    assert {get_device(device_id) for device_id in THE_CPU} == {CPU}
    there = numbers().to(sim[1])
    second = [1, "1", "gpu:1", "SIM:1", np.uint8(1), sim[1], there]
    assert {get_device(device_id) for device_id in second} == {there.device}
    assert {to_device(numbers(), device_id).device for device_id in second} == {there.device}


def test_a_fallback_may_be_an_accelerator(sim):
    assert get_device("musa", fallback=1) == sim[1]


def test_a_higher_index_with_no_accelerator_warns_once_whatever_the_filters():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert get_device(1) == get_device(1) == to_device(numbers(), 3).device == CPU
    assert [(w.category, w.filename) for w in caught] == [(PlacementWarning, __file__)]


@pytest.mark.parametrize("device_id", [2, "gpu:2", "sim:2", "sim:256", 2**70])
def test_an_index_beyond_the_count(device_id, sim):
    with pytest.raises(DeviceUnavailableError, match=f"{device_id}.*has 2 devices.*from 0 to 1"):
        get_device(device_id)


@pytest.mark.parametrize(
    "device_id", ["cuda:1", "musa", "rocm:0", "neuron:1", "ipu", torch.device("cuda")], ids=str
)
def test_a_name_is_a_requirement(device_id):
    with pytest.raises(DeviceUnavailableError, match=f"{device_id}.*no accelerator.*fallback="):
        get_device(device_id)
    assert get_device(device_id, fallback="meta") == torch.device("meta")
    assert get_device(device_id, fallback=0) == CPU


BAD_VALUES = [-2, "cuda:x", "cdua", "0,1", "", "cuda:-1", "cpu:1", "auto:0", "٣", "1.0", (99, 0)]


@pytest.mark.parametrize(
    ("device_id", "error"),
    [(bad, ValueError) for bad in BAD_VALUES]
    + [(bad, TypeError) for bad in (True, 1.5, 1.0, np.True_, [0], b"cpu", (True, 0))],
    ids=repr,
)
def test_a_bad_id_even_after_a_good_one_that_compares_equal(device_id, error, sim):
    to_device(numbers(), 1)
    for call in (get_device, set_device, lambda bad: to_device(numbers(), bad)):
        with pytest.raises(error, match="Use ") as caught:
            call(device_id)
        assert repr(device_id) in str(caught.value)
    with pytest.raises(error):
        get_device(device_id, fallback="cpu")


def test_a_misspelt_name_gets_a_suggestion_and_a_bad_fallback_shows_at_once():
    with pytest.raises(ValueError, match="Did you mean 'cuda'"):
        get_device("cdua")
    with pytest.raises(TypeError):
        get_device(0, fallback=1.5)


def test_the_default_device(sim, monkeypatch):
    assert to_device(numbers()).device == sim[0]
    torch.sim.set_device(1)
    assert to_device(numbers()).device == get_device("sim") == sim[1]
    assert set_device(0) == sim[0] and torch.sim.current_device() == 0
    torch.sim.set_device(1)
    assert to_device(numbers()).device == get_device("gpu") == sim[0]
    assert set_device("cpu") == to_device(numbers()).device == CPU
    assert get_device(0) == sim[0]
    device_manager.refresh()
    assert to_device(numbers()).device == sim[1]


def test_a_required_backend_beats_any_fallback(monkeypatch):
    monkeypatch.setenv("PLACEMENT_BACKEND", "CUDA")
    for device_id in (None, 0, "auto", "cuda"):
        with pytest.raises(DeviceUnavailableError, match="PLACEMENT_BACKEND.*cuda is absent"):
            get_device(device_id, fallback="cpu")
    assert DeviceManager(backend="cpu").backend == "cpu"
    with pytest.raises(DeviceUnavailableError, match="none of that name.*cuda"):
        DeviceManager(backend="cdua").to_torch_device()


def test_requiring_the_cpu_still_lets_a_name_through(monkeypatch):
    stacks.cuda(monkeypatch)
    monkeypatch.setenv("PLACEMENT_BACKEND", "cpu")
    assert (get_device(0), get_device("cuda:1")) == (CPU, torch.device("cuda:1"))


def test_eight_threads_detect_once_and_agree(sim):
    probes, answers, start = [], [], threading.Barrier(8)

    class Slow(Vendor):
        name = device_type = "sim"

        def probe(self):
            probes.append(threading.Event().wait(0.05))
            return 2

    manager = DeviceManager(vendors=[Slow()])

    def work():
        start.wait()
        (moved,) = manager.move_tensor_to_device([numbers()], "auto")
        answers.append((manager.to_torch_device(1), moved.device))

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(probes), len(answers), len(set(answers))) == (1, 8, 1)


@pytest.mark.parametrize("call", [place, get_device, lambda given: to_device(numbers(), given)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, " BFloat16"])
def test_a_dtype_as_the_device_points_to_dtype(call, dtype):
    with pytest.raises((TypeError, ValueError), match="dtype=torch.bfloat16"):
        call(dtype)


def test_a_pair_that_looks_like_two_gpus_warns():
    assert get_device((1, 0)) == get_device((DLDeviceType.kDLCPU, 2)) == CPU
    with warns_once("not as a list of GPUs"):
        assert get_device((1, 2)) == CPU
