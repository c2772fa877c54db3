import pytest
import torch

from placement import PlacementError, device_manager, get_device, prefetch, to_device
from placement.kernels import Program, kernel
from placement.testing import simulate
from tests.simulator.as_cuda import MARKS
from tests.support import numbers, run, transfers_during

pytestmark = MARKS


def test_it_is_cuda():
    assert get_device() == torch.device("cuda:0")
    assert (device_manager.backend, device_manager.distributed_backend) == ("cuda", "nccl")
    assert device_manager.info(1).arch == "sm_80"
    assert device_manager.info(1).amp_dtype is torch.bfloat16


@pytest.mark.parametrize("words", [[], ["--json"], ["doctor"]], ids=str)
def test_each_list_of_devices_says_that_they_are_simulated(words):
    assert run("-m", "placement", *words, hide=False).count("Simulated GPU") == 2


def test_small_tensors_go_up_in_one_copy():
    moved, counts = transfers_during(lambda: to_device([numbers() for _ in range(100)], 1))
    assert counts.up == 1
    assert moved[-1].tolist() == [1, 2, 3]


def test_prefetching():
    assert [batch.tolist() for batch in prefetch([numbers()] * 3, 1)] == [[1, 2, 3]] * 3


def test_a_program_runs_on_the_host():
    x = numbers().cuda()
    Program("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }")["twice"].prepare(1, 3)(x)
    assert x.tolist() == [2, 4, 6]


def test_a_kernel_falls_back():
    chosen = kernel(lambda x: "torch")
    for backend in ("cuda", "triton"):
        chosen.register(backend, lambda x: "a GPU's")
    assert chosen(numbers().cuda()) == "torch"


def test_the_fixture_gives_the_first_card(sim_device):
    assert sim_device == get_device() == torch.device("cuda:0")


def test_a_second_simulator_is_refused():
    with pytest.raises(PlacementError, match="stands in for CUDA"):
        simulate()
