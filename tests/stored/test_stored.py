"""What users pickled with a release opens whole, and works."""

import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch

from placement import (
    DeviceInfo,
    DeviceUnavailableError,
    DLDeviceType,
    GPUVendor,
    PlacementError,
    PlacementWarning,
    device_manager,
    device_of,
    to_device,
)
from placement.kernels import CompileError, KernelBackend, Program
from tests.stored import models
from tests.support import CPU, numbers

SOURCE = "template <class T> __global__ void add(T* x) { x[threadIdx.x] += BY + EXTRA; }"
BROKEN_SOURCE = "__global__ void broken(float* x) { x[0] = undeclared; }"
FORMAT_1, FORMAT_2 = ["2b1b102"], ["1e00ae0", "93ccf3f"]
in_format_2 = pytest.mark.parametrize("records", FORMAT_2, indirect=True)


class Unpickler(pickle.Unpickler):
    """Finds the user's classes in `models.py`, whatever the pickle calls their module."""

    def find_class(self, module, name):
        return super().find_class(models.__name__ if module.startswith("tests.") else module, name)


def load(name):
    with (Path(__file__).parent / f"{name}.pickle").open("rb") as file:
        return Unpickler(file).load()


@pytest.fixture(params=FORMAT_1 + FORMAT_2)
def records(request, sim):
    return load(f"records-{request.param}")


@pytest.fixture
def from_the_cpu():
    return load("cpu-1e00ae0")


def test_a_device_info(records, sim):
    info = records["info"]
    assert type(info) is DeviceInfo
    facts = {f.name: getattr(info, f.name) for f in dataclasses.fields(info) if f.name[0] != "_"}
    assert {name: fact for name, fact in facts.items() if fact is not None} == {
        "device": sim[1],
        "index": 1,
        "name": "Simulated",
        "vendor": GPUVendor.Unknown,
        "backend": "sim",
        "kind": "accelerator",
        "total_memory": 2**34,
        "kernel_backends": (KernelBackend.torch,),
        "dlpack_device": (DLDeviceType.kDLExtDev, 1),
    }
    assert (info.supports(torch.bfloat16), info.align_words(4)) == (True, None)
    assert {info, pickle.loads(pickle.dumps(info))} == {info}


def test_enums(records):
    assert records["vendor"] is GPUVendor.MooreThreads
    assert records["code"] is DLDeviceType.kDLROCM
    assert records["backend"] is KernelBackend.triton


def test_an_error(records):
    assert type(records["error"]) is DeviceUnavailableError
    assert str(records["error"]) == "no device"


def test_the_rows_of_where(records):
    (row,) = records["rows"]
    assert row._fields == ("path", "device", "dtype", "shape", "nbytes")
    assert row == ('batch["x"]', CPU, torch.float32, (2,), 8)


@pytest.mark.parametrize(
    ("records", "copies"), [("2b1b102", 0), ("1e00ae0", 1), ("93ccf3f", 1)], indirect=["records"]
)
def test_transfer_counts(records, copies):
    assert records["counts"]._asdict() == {"up": 0, "down": copies, "across": 0, "waits": copies}


@in_format_2
def test_a_program_launches(records, sim):
    x = numbers().to(sim[1])
    assert type(records["program"]) is Program
    records["program"]["scale"](x, grid=1, block=3)
    assert x.tolist() == [3, 6, 9]


@in_format_2
def test_a_random_state_gives_the_same_numbers(records, sim):
    device_manager.set_rng_state(torch.load(io.BytesIO(records["random"]), weights_only=True))
    drawn = [torch.rand(2, device=device).tolist() for device in (CPU, sim[0])]
    assert drawn == records["drawn next"]


def test_the_random_state_of_a_machine_with_no_accelerator(from_the_cpu):
    device_manager.set_rng_state(from_the_cpu["random"])
    assert torch.rand(2).tolist() == from_the_cpu["drawn next"]


def test_the_cpus_device_info(from_the_cpu):
    info = from_the_cpu["info"]
    assert type(info) is DeviceInfo
    assert (info.device, info.index, info.kind) == (CPU, None, "cpu")
    assert info.supports(torch.float64)
    assert info.align_words(4) == 16


def test_every_member_of_every_enum(from_the_cpu):
    enums = from_the_cpu["enums"]
    assert [kind.__name__ for kind in enums] == ["GPUVendor", "DLDeviceType", "KernelBackend"]
    for kind, members in enums.items():
        assert [name for name, member in members.items() if member is not kind[name]] == []


@pytest.mark.parametrize(
    ("key", "kind", "text"),
    [
        ("error", PlacementError, "cannot be placed"),
        ("warning", PlacementWarning, "not quite as asked"),
    ],
)
def test_an_error_and_a_warning(key, kind, text, from_the_cpu):
    assert type(from_the_cpu[key]) is kind
    assert str(from_the_cpu[key]) == text


def test_a_compile_error(from_the_cpu):
    error = from_the_cpu["compile error"]
    assert type(error) is CompileError
    assert error.source == BROKEN_SOURCE
    assert "undeclared" in error.log
    assert BROKEN_SOURCE in str(error)


def test_a_program_keeps_its_options(from_the_cpu, sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, x = from_the_cpu["program"], numbers().to(sim[1])
    program["add<float>"](x, grid=1, block=3)
    assert program.source == SOURCE
    assert x.tolist() == [14, 15, 16]
    assert list((tmp_path / "kept").iterdir())


def test_placed_models():
    encoder, scale, agent = stored = load("models-2b1b102")
    assert list(map(type, stored)) == [models.Encoder, models.Scale, models.Agent]
    assert encoder(torch.ones(2, dtype=torch.float64)).item() == 3
    assert (encoder.counts.dtype, scale.gain.item()) == (torch.float32, 2)
    assert agent.table.tolist() == [0, 1, 2]
    assert device_of(to_device(stored, "meta")).type == "meta"


def test_a_model_that_was_placed_with_keep_dtype(from_the_cpu, device_or_meta):
    model = from_the_cpu["model"]
    assert type(model) is models.Rotary
    assert model(torch.ones(2, dtype=torch.bfloat16)).item() == 3
    assert model.positions.dtype == torch.float32
    assert model.positions.tolist() == [257, 999]
    assert device_of(to_device(model, device_or_meta)) == device_or_meta


def test_a_model_that_was_placed_on_an_accelerator(sim):
    model = load("simulator-1e00ae0")
    assert type(model) is models.Tied
    assert model.head.weight is model.tokens.weight
    assert (model.head.weight.device, model.head.weight.dtype) == (sim[1], torch.float16)
    assert (model.scale.device, model.scale.dtype) == (sim[1], torch.float32)
    assert model.counts.device == CPU
    assert model(torch.tensor([0], device=sim[1])).tolist() == [[4098] * 3]
    assert device_of(to_device(model, 0)) == sim[0]
