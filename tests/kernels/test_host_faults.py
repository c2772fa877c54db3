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
from tests.support import start_simulator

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
