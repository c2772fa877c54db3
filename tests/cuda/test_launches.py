"""Kernel source through the real NVRTC, as the stand-in driver sees its launches."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from placement import PlacementError
from placement.kernels import kernel
from tests.cuda.driver import (
    alone,
    cards_with_a_context,
    current_context,
    last_launch,
    set_current_context,
)
from tests.kernels.kernel_source import new_program

pytestmark = [pytest.mark.stack, pytest.mark.real_machine]


def tensors(device):
    return torch.empty(1000, device=device), torch.empty(1000, device=device)


@alone
def test_a_launch_gets_its_arguments_sizes_card_and_stream():
    x, out = tensors("cuda:1")
    with torch.cuda.device(1):
        stream = torch.cuda.Stream()
        torch.cuda.set_stream(stream)
    new_program()["scale<float>"].prepare(1000)(x, out, 2.5, -7, shared_bytes=64)
    launch = last_launch()
    assert launch.name == b"_Z5scaleIfEvPKT_PS0_fi"
    assert list(launch.sizes) == [8, 1, 1, 128, 1, 1, 64]
    assert struct.unpack("QQf4xi4x", launch.arguments) == (x.data_ptr(), out.data_ptr(), 2.5, -7)
    assert (launch.card, launch.stream) == (1, stream.cuda_stream)
    assert torch.cuda.current_device() == 0


@alone
def test_no_other_card_gets_a_context():
    new_program()["scale<float>"].prepare(1)(*tensors("cuda:1"), 1.0, 1)
    assert cards_with_a_context() == [1]


@alone
def test_a_new_thread_can_launch_as_a_kernels_implementation():
    launch = new_program()["scale<float>"].prepare(1, 7)
    chosen = kernel(lambda *args: None)
    chosen.register("cuda", launch)
    launch(*tensors("cuda:0"), 1.0, 1)
    with ThreadPoolExecutor() as pool:
        pool.submit(chosen, *tensors("cuda:0"), 1.0, 5).result()
    assert last_launch().arguments[3] == 5


@alone
def test_the_limits_are_the_kernels_own_and_nvrtc_tells_the_types():
    scale = new_program()["scale<__half>"]
    halves = [torch.empty(4, dtype=torch.float16, device="cuda")] * 2
    assert scale.max_threads_per_block(0) == 128
    with pytest.raises(ValueError, match="0 to 48128"):
        scale(*halves, 1.0, 4, grid=1, block=1, shared_bytes=48 * 2**10)
    with pytest.raises(TypeError, match="tensor of torch.float16"):
        scale(*tensors("cuda"), 1.0, 4, grid=1, block=1)


@alone
def test_a_constant_is_copied_and_a_drivers_error_is_told():
    program = new_program()
    program.set_constant("taps", torch.arange(5.0).cuda())
    assert list(last_launch().constant) == [0, 1, 2, 3, 4]
    with pytest.raises(PlacementError, match="on cuda:0: named symbol not found"):
        program.set_constant("outer::second", torch.tensor(1, dtype=torch.int32).cuda())


@alone
def test_another_librarys_context_stays_current():
    program, theirs = new_program(), 0xC0DE
    arguments, value = tensors("cuda:1"), torch.tensor(1, dtype=torch.int32).cuda()
    set_current_context(theirs)
    program["scale<float>"].prepare(1)(*arguments, 1.0, 1)
    assert last_launch().card == 1
    assert current_context() == theirs
    with pytest.raises(PlacementError, match="not found"):
        program.set_constant("outer::second", value)
    assert current_context() == theirs
