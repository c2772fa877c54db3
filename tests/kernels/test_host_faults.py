"""On the CPU and the simulator, a kernel that goes wrong leaves the process running."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from placement import PlacementError
from placement.kernels import CompileError, Program
from tests.support import needs_linux, start_simulator

pytestmark = needs_linux  # kernel source has been compiled nowhere else

PROGRAM = Program(Path(__file__).with_name("faults.cu").read_text())
ONE = {"grid": 1, "block": 1}


@pytest.fixture(params=["cpu", "sim"])
def on_host(request, host):
    """Never a real GPU, where a fault spoils every later test."""
    return start_simulator()[0] if request.param == "sim" else torch.device("cpu")


def zeros(count, device="cpu"):
    return torch.zeros(count, dtype=torch.int32, device=device)


def test_ctrl_c_stops_a_launch_between_blocks():
    visits = zeros(5000)
    seen = visits.numpy()

    def press_once_it_runs():
        while not seen.any():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    PROGRAM["visit_slowly"].max_threads_per_block("cpu")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=press_once_it_runs, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            PROGRAM["visit_slowly"](visits, grid=len(visits), block=2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert visits.unique().tolist() == [0, 2]


def test_a_long_launch_runs_each_block_once(on_host):
    visits = zeros(120, on_host)
    PROGRAM["visit_slowly"](visits, grid=(4, 5, 6), block=2)
    assert visits.tolist() == [2] * 120


@pytest.mark.parametrize(
    ("faults_at", "words"),
    [
        ((6, -1), r"failed assert\(number != asserts_at\) on line 14 of kernel.cu"),
        ((-1, 6), r"called __trap\(\) .* on line 15"),
    ],
)
def test_an_assert_or_a_trap_is_an_error_and_the_next_launch_works(faults_at, words, on_host):
    thread = r"In count, thread \(2, 0, 0\) of block \(1, 0, 0\) "
    with pytest.raises(PlacementError, match=thread + words):
        PROGRAM["count"](zeros(1, on_host), *faults_at, grid=3, block=4)
    PROGRAM["count"](total := zeros(1, on_host), -1, -1, grid=3, block=4)
    assert total.item() == 12


def test_a_fault_goes_to_the_thread_that_launched():
    def fails(asserts_at):
        try:
            PROGRAM["count"](zeros(1), asserts_at, -1, grid=50, block=4)
        except PlacementError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [-1, 150] * 10)) == [False, True] * 10


@pytest.mark.parametrize("remainder", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "by"),
    [
        *(("divide", torch.int32, by) for by in (0, -1)),
        *(("divide_long", torch.int64, by) for by in (0, -1)),
        ("divide_byte", torch.uint8, 0),
    ],
)
def test_a_division_with_no_result_is_an_error(name, dtype, by, remainder, on_host):
    x = torch.tensor([torch.iinfo(dtype).min, 7], dtype=dtype).to(on_host)
    with pytest.raises(PlacementError, match=f"In {name}, .* by zero, .* on line 2[03] "):
        PROGRAM[name](x, by, remainder, **ONE)
    PROGRAM[name](x[1:], 2, remainder, **ONE)
    assert x[1].item() == (1 if remainder else 3)


def test_other_overflows_give_what_a_gpu_does():
    x, y = zeros(1) + (2**31 - 1), torch.ones(1)
    PROGRAM["overflow"](x, y, **ONE)
    assert x.item() == -(2**31)
    assert y.item() == float("inf")


def test_each_thread_has_as_much_local_memory_as_on_nvidia(on_host):
    PROGRAM["fill_512_kib"](x := zeros(4, on_host), grid=1, block=4)
    assert x.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("name", "arguments"), [("fill_1_mib", ()), ("fill_32_mib", ()), ("recurse", (10**8,))]
)
def test_a_full_stack_is_an_error_and_the_next_launch_works(name, arguments, on_host):
    with pytest.raises(PlacementError, match=f"In {name}, .* 512 KiB"):
        PROGRAM[name](zeros(4, on_host), *arguments, grid=1, block=4)
    PROGRAM["recurse"](x := zeros(4, on_host), 100, grid=1, block=4)
    assert x.tolist() == [0, 0, 100, 0]


def test_a_vast_local_array_does_not_compile():
    program = Program("__global__ void vast(int* x) { volatile int a[1 << 28]; a[*x] = 1; }")
    with pytest.raises(CompileError, match="vast"):
        program["vast"](zeros(1), **ONE)


def test_a_return_before_a_barrier_is_no_fault(on_host):
    x = torch.arange(3, dtype=torch.int32).to(on_host)
    PROGRAM["reverse"](x, 3, grid=1, block=8)
    assert x.tolist() == [2, 1, 0]
