"""What programs ask behind `is_available()` has an answer."""

import pytest
import torch
from torch import cuda
from truth import not_on_cuda

needs_the_accelerator = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")


def test_the_capability_agrees_with_the_dtypes_and_the_architectures():
    major, minor = cuda.get_device_capability()
    properties = cuda.get_device_properties(0)
    assert (properties.major, properties.minor) == (major, minor)
    assert (major >= 8) == cuda.is_bf16_supported()
    assert f"sm_{major}{minor}" in cuda.get_arch_list()
    assert properties.total_memory // properties.multi_processor_count > 0


def test_the_statistics_of_memory_have_cudas_keys():
    stats = cuda.memory_stats()
    assert stats["active_bytes.all.peak"] >= stats["num_alloc_retries"] == stats["num_ooms"] == 0
    assert cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] >= 0


@needs_the_accelerator
def test_the_accelerator_is_cuda():
    from torch import accelerator

    assert accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == cuda.device_count()
    assert torch.ones(1, device=accelerator.current_accelerator()).is_cuda


@needs_the_accelerator
def test_torchs_own_streams_and_events():
    start, end = (torch.Event("cuda", enable_timing=True) for _ in "ab")
    start.record()
    with torch.Stream("cuda") as stream:
        end.record(stream)
    torch.accelerator.synchronize()
    assert start.elapsed_time(end) >= 0


@not_on_cuda
@pytest.mark.parametrize(
    "ask",
    [
        lambda: cuda.utilization() + cuda.temperature() + cuda.power_draw() + 1,
        lambda: cuda.nccl.version() >= (2, 10),
        lambda: int(torch.version.cuda.split(".")[0]),
        lambda: torch.backends.cudnn.version() >= 8000,
        lambda: cuda.set_per_process_memory_fraction(0.9) is None,
        lambda: cuda.get_device_properties(0).uuid,
        lambda: cuda.cudart().cudaProfilerStart() == 0,
        lambda: cuda.memory_summary(),
        lambda: cuda.get_device_capability(cuda.device(0)),
        lambda: torch._C._cuda_getCurrentRawStream,  # as bitsandbytes is imported
    ],
)
def test_none_ends_the_program(ask):
    assert ask()


def test_the_cache_of_fft_plans_can_be_cleared():
    torch.backends.cuda.cufft_plan_cache.clear()
    assert torch.backends.cuda.cufft_plan_cache[0].size == 0


def test_what_torch_does_with_no_card_still_works():
    source = "template <typename T> T same(T x) { return x; }"
    assert callable(cuda.jiterator._create_jit_fn(source))  # noqa: SLF001 (documented by torch)


def test_torchs_private_questions_find_the_device():
    kind = torch._utils._get_available_device_type()  # noqa: SLF001
    assert (kind, torch._utils._get_device_module(kind).is_available()) == ("cuda", True)  # noqa: SLF001
