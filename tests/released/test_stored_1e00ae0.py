"""What users pickled with 1e00ae0 (stored format 2) opens whole, and works."""

import io
import pickle
from pathlib import Path

import pytest
import torch

from placement import (
    DeviceInfo,
    PlacementError,
    PlacementWarning,
    device_manager,
    device_of,
    to_device,
)
from placement.kernels import CompileError, Program
from tests.released import models_1e00ae0 as models
from tests.released import test_stored
from tests.released.test_names import INFO_FIELDS
from tests.support import CPU, numbers


def load(name):
    return pickle.loads((Path(__file__).parent / "stored" / f"{name}-1e00ae0.pickle").read_bytes())


@pytest.fixture
def records(sim):
    return load("records")


@pytest.fixture
def from_the_cpu():
    return load("cpu")


@pytest.mark.parametrize(
    "check", ["test_a_device_info", "test_enums", "test_an_error", "test_rows_and_counts"]
)
def test_what_the_first_format_had_too(check, records):
    getattr(test_stored, check)(records)


def test_every_field_of_a_device_info(records, sim):
    known = {"device": sim[1], "index": 1, "name": "Simulated", "backend": "sim"}
    known |= {"kind": "accelerator", "total_memory": 2**34}
    names = INFO_FIELDS - {"vendor", "kernel_backends", "dlpack_device"}  # checked above
    assert {name: getattr(records["info"], name) for name in names} == dict.fromkeys(names) | known


def test_the_values_of_rows_and_counts(records):
    assert records["rows"] == [('batch["x"]', CPU, torch.float32, (2,), 8)]
    assert records["counts"] == (0, 1, 0, 1)


def test_a_program_launches(records, sim):
    x = numbers().to(sim[1])
    assert type(records["program"]) is Program
    records["program"]["scale"](x, grid=1, block=3)
    assert x.tolist() == [3, 6, 9]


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
    assert error.source == models.BROKEN_SOURCE
    assert "undeclared" in error.log
    assert models.BROKEN_SOURCE in str(error)


def test_a_program_keeps_its_options(from_the_cpu, sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, x = from_the_cpu["program"], numbers().to(sim[1])
    program["add<float>"](x, grid=1, block=3)
    assert program.source == models.SOURCE
    assert x.tolist() == [14, 15, 16]
    assert list((tmp_path / "kept").iterdir())


def test_a_model_that_was_placed_with_keep_dtype(from_the_cpu, device_or_meta):
    model = from_the_cpu["model"]
    assert type(model) is models.Rotary
    assert model(torch.ones(2, dtype=torch.bfloat16)).item() == 3
    assert model.positions.dtype == torch.float32
    assert model.positions.tolist() == [257, 999]
    assert device_of(to_device(model, device_or_meta)) == device_or_meta


def test_a_model_that_was_placed_on_an_accelerator(sim):
    model = load("simulator")
    assert type(model) is models.Tied
    assert model.head.weight is model.tokens.weight
    assert (model.head.weight.device, model.head.weight.dtype) == (sim[1], torch.float16)
    assert (model.scale.device, model.scale.dtype) == (sim[1], torch.float32)
    assert model.counts.device == CPU
    assert model(torch.tensor([0], device=sim[1])).tolist() == [[4098] * 3]
    assert device_of(to_device(model, 0)) == sim[0]
