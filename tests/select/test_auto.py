import ctypes
import subprocess
import sys

import pytest
import torch

from placement import (
    DeviceManager,
    DeviceUnavailableError,
    device_manager,
    get_device,
    to_device,
)
from placement._select.sizes import parse_size
from tests.cuda.stand_ins import DRIVER_NOT_LOADED, GIB, Card
from tests.fakes import stacks
from tests.support import (
    CPU,
    environment,
    needs_simulator,
    start_simulator,
)

STARTS_A_CONTEXT = {"mem_get_info", "set_device", "synchronize"}


def cards(*free_gib):
    return [Card(free=free * GIB) for free in free_gib]


def test_the_choice_sticks_until_refresh():
    devices = start_simulator(memory=2**24)
    held = [torch.empty(2**20, device=devices[0])]
    assert get_device("auto", min_free_memory="10 MiB") == devices[1]
    held.append(to_device(torch.empty(3 * 2**20), "auto"))
    assert get_device("auto") == get_device("auto", min_free_memory="10MiB") == devices[1]
    device_manager.refresh()
    assert get_device("auto") == devices[0]


def test_too_little_memory_lists_what_each_has(monkeypatch):
    stacks.cuda(monkeypatch, cards(1, 3))
    with pytest.raises(DeviceUnavailableError, match="10.0 GiB.*0 has 1.0 GiB.*1 has 3.0 GiB"):
        get_device("auto", min_free_memory="10GiB")
    assert get_device("auto", min_free_memory=10 * GIB, fallback="cpu") == CPU
    with pytest.raises(ValueError, match="get_device\\('auto'"):
        get_device(0, min_free_memory=1)


def test_sizes():
    sizes = {"10GiB": 10 * GIB, "512 MB": 512_000_000, " 1.5kib ": 1536, "7": 7, 2e9: 2 * 10**9}
    assert {text: parse_size(text) for text in sizes} == sizes
    for bad in ("", "lots", "10 G", "-1GB", -1, float("nan")):
        with pytest.raises(ValueError, match="10GiB"):
            parse_size(bad)
    with pytest.raises(TypeError):
        parse_size(True)


@pytest.mark.parametrize(
    ("visible", "order", "expected"),
    [
        (None, [0, 1, 2], 1),
        ("2,0", [2, 0], 0),
        ("GPU-000,GPU-1111", [0, 1], 1),
        ("0,2,x,1", [0, 2], 1),
    ],
)
def test_nvml_is_matched_to_torchs_numbering(visible, order, expected, monkeypatch):
    machine = cards(10, 70, 40)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    calls = stacks.cuda(monkeypatch, machine, visible=[machine[place] for place in order])
    assert get_device("auto").index == expected
    assert device_manager.memory(0)[0] == machine[order[0]].free
    assert "A100" in device_manager._repr_html_()
    assert set(calls) <= {"device_count", "is_initialized"}


@pytest.mark.parametrize(("order", "expected"), [("PCI_BUS_ID", 0), ("FASTEST_FIRST", 1)])
def test_unlike_cards_follow_the_device_order(order, expected, monkeypatch):
    slow, fast = Card("NVIDIA A2", 15 * GIB), Card("NVIDIA H100", GIB, (9, 0))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    calls = stacks.cuda(monkeypatch, [slow, fast], visible=[fast, slow] if expected else None)
    assert get_device("auto").index == expected
    assert not STARTS_A_CONTEXT & set(calls)


@pytest.mark.parametrize(("visible", "free"), [("MIG-bb", 5), ("0", 9)])
def test_a_mig_slice_has_its_own_memory(visible, free, monkeypatch):
    slices = (Card("1g.10gb", 9 * GIB, uuid="MIG-aa"), Card("1g.10gb", 5 * GIB, uuid="MIG-bb"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    stacks.cuda(monkeypatch, [Card(slices=slices)])
    assert device_manager.memory("auto")[0] == free * GIB


def test_a_card_without_kernels_is_passed_over(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    stacks.cuda(monkeypatch, [Card("Tesla K80", 70 * GIB, (3, 7)), Card(free=GIB)])
    assert get_device("auto").index == 1


def test_a_discrete_card_beats_a_freer_integrated_one(monkeypatch):
    stacks.rocm(monkeypatch, free=(60 * GIB, 8 * GIB), integrated={0})
    assert get_device("auto").index == 1


def test_locks_only_break_near_ties(monkeypatch, host):
    stacks.cuda(monkeypatch, cards(76, 80, 40))
    managers = [DeviceManager() for _ in range(3)]
    assert [manager.to_torch_device("auto").index for manager in managers] == [1, 0, 1]
    (folder,) = host.root.glob("placement-*")
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("spoil", ["missing", "shared"])
def test_a_bad_lock_folder_only_loses_the_spreading(spoil, monkeypatch, host):
    stacks.cuda(monkeypatch, cards(80, 80))
    if spoil == "missing":
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(host.root / "missing"))
    else:
        get_device("auto")
        next(host.root.glob("placement-*")).chmod(0o777)
    managers = [DeviceManager() for _ in range(2)]
    assert [manager.to_torch_device("auto").index for manager in managers] == [0, 0]


@needs_simulator
def test_four_jobs_take_a_device_each_and_a_killed_one_frees_its_own():
    code = (
        "from placement import get_device, testing; testing.simulate(count=4); "
        "print(flush=True); input(); print(get_device('auto'), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    jobs = [
        subprocess.Popen([sys.executable, "-c", code], env=environment(), **pipes) for _ in "1234"
    ]
    try:
        for job in jobs:
            job.stdout.readline()
        for job in jobs:
            job.stdin.write("go\n")
        taken = [job.stdout.readline().strip() for job in jobs]
        assert sorted(taken) == ["sim:0", "sim:1", "sim:2", "sim:3"]
        victim = jobs[taken.index("sim:2")]
        victim.kill()
        victim.wait()
        assert start_simulator(count=4)[2] == get_device("auto")
    finally:
        for job in jobs:
            job.kill()
            job.communicate()


def test_the_only_card_must_be_usable_too(monkeypatch):
    stacks.cuda(monkeypatch, [Card("Tesla K80", GIB, (3, 7))])
    assert get_device("auto", fallback="cpu") == CPU


def test_one_lost_card_does_not_hide_the_others_memory(monkeypatch):
    machine = [*cards(1, 70), Card(is_lost=True)]
    stacks.cuda(monkeypatch, machine, visible=machine[:2])
    assert get_device("auto").index == 1


def test_nvml_is_opened_once_for_all_cards_and_memory_is_read_afresh(monkeypatch):
    machine = cards(*range(1, 9))
    stacks.cuda(monkeypatch, machine)
    get_device(0)
    starts = ctypes.c_int.in_dll(stacks.nvml(monkeypatch, machine), "stand_in_starts")
    starts.value = 0
    assert get_device("auto").index == 7
    assert starts.value == 1
    device_manager.info(7)
    assert starts.value == 1
    machine[7].free = 5
    stacks.nvml(monkeypatch, machine)
    assert device_manager.memory(7)[0] == 5


@pytest.mark.parametrize(("cuda", "runs"), [("13.0", False), ("13.2", True), ("14.0", True)])
def test_jetson_orin_runs_sm_80_from_cuda_13_2(cuda, runs, monkeypatch):
    stacks.cuda(monkeypatch, [Card("Orin", None, (8, 7))], driver=14000)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert (get_device("auto", fallback="cpu") != CPU) == runs


def test_one_failed_start_of_nvml_is_not_remembered(monkeypatch):
    machine = cards(5, 70)
    stacks.cuda(monkeypatch, machine, error=DRIVER_NOT_LOADED)
    device_manager._repr_html_()
    stacks.nvml(monkeypatch, machine)
    assert get_device("auto").index == 1


@pytest.mark.parametrize("fraction", [0.5, "0.9", 1e-9])
def test_a_fraction_of_memory_is_refused(fraction):
    with pytest.raises(ValueError, match="takes no fraction"):
        get_device("auto", min_free_memory=fraction)


@pytest.mark.parametrize("size", [8e9, 0, 1, "0.5 GiB"])
def test_other_sizes_stay_valid(size, sim):
    assert get_device("auto", min_free_memory=size) in sim
