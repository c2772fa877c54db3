"""The table of `to_device`'s options in docs/moves.md, as of 1e00ae0."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

from placement import device_manager, to_device
from placement.testing import transfer_counts
from tests.released.moving import HALF, SINGLE, Record, kind_of, layer_with, trained
from tests.support import CPU, Box, numbers

Pair = collections.namedtuple("Pair", "x y")
HOLDERS = [dict, Box, Record, Pair, layer_with]


def read(holder, name):
    return holder[name] if isinstance(holder, dict) else getattr(holder, name)


class Exported:
    """An array of another library, which offers only DLPack."""

    def __init__(self):
        self.array = np.arange(3, dtype="float32")

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


ARRAYS = pytest.mark.parametrize(
    "make", [lambda: np.arange(3, dtype="float32"), Exported], ids=["NumPy", "DLPack"]
)


# `dtype=`


@pytest.mark.parametrize("source", [torch.float16, torch.float32, torch.float64])
def test_dtype_casts_floats(source, device):
    (moved,) = to_device([numbers().to(source)], device, dtype=HALF)
    assert kind_of(moved) == (device, HALF)
    assert moved.tolist() == [1, 2, 3]


@pytest.mark.parametrize("source", [torch.int64, torch.uint8, torch.bool, torch.complex64])
@pytest.mark.parametrize("holder", HOLDERS)
def test_dtype_never_casts_integers_or_complex_numbers(holder, source, device_or_meta):
    moved = to_device(holder(x=numbers().to(source), y=None), device_or_meta, dtype=HALF)
    assert kind_of(read(moved, "x")) == (device_or_meta, source)


@pytest.mark.parametrize("fused", [False, True])
def test_dtype_never_casts_a_step_count(fused, device_or_meta):
    model, optimizer = to_device(trained(fused=fused), device_or_meta, dtype=HALF)
    assert optimizer.state[model.weight]["exp_avg"].dtype == HALF
    assert optimizer.state[model.weight]["step"].dtype == SINGLE


def test_dtype_never_casts_a_loss_scale(device_or_meta):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(numbers())
    (moved,) = to_device([scaler], device_or_meta, dtype=torch.float16)
    assert kind_of(moved._scale) == (device_or_meta, SINGLE)


# `keep_dtype=`


@pytest.mark.parametrize("names", ["y", ["y", "absent"]])
@pytest.mark.parametrize("holder", HOLDERS)
def test_keep_dtype_moves_without_casting_at_any_depth(holder, names, device_or_meta):
    batch = {"outer": [holder(x=numbers(), y=[{"inner": numbers()}])]}
    (moved,) = to_device(batch, device_or_meta, dtype=HALF, keep_dtype=names)["outer"]
    assert kind_of(read(moved, "x")) == (device_or_meta, HALF)
    assert kind_of(read(moved, "y")[0]["inner"]) == (device_or_meta, SINGLE)


def test_keep_dtype_names_children_and_parameters(device_or_meta):
    model = nn.ModuleDict({"body": nn.Linear(1, 1), "norm": nn.BatchNorm1d(1)})
    to_device(model, device_or_meta, dtype=HALF, keep_dtype=["norm", "bias"])
    kept = model.body.bias, model.norm.weight, model.norm.running_var
    assert set(map(kind_of, kept)) == {(device_or_meta, SINGLE)}
    assert model.body.weight.dtype == HALF


# `skip_keys=`


@pytest.mark.parametrize("names", ["y", ["y", "absent"]])
@pytest.mark.parametrize("holder", HOLDERS)
def test_skip_keys_leaves_tensors_at_any_depth(holder, names, device_or_meta):
    skipped = numbers()
    batch = {"outer": [holder(x=numbers(), y=[{"inner": skipped}])]}
    (moved,) = to_device(batch, device_or_meta, dtype=HALF, skip_keys=names)["outer"]
    assert kind_of(read(moved, "x")) == (device_or_meta, HALF)
    assert read(moved, "y")[0]["inner"] is skipped
    assert kind_of(skipped) == (CPU, SINGLE)


def test_skip_keys_names_children_and_parameters(device_or_meta):
    model = nn.ModuleDict({"body": nn.Linear(1, 1), "norm": nn.BatchNorm1d(1)})
    to_device(model, device_or_meta, skip_keys=["norm", "bias"])
    assert {t.device for t in (model.body.bias, model.norm.weight, model.norm.running_var)} == {CPU}
    assert model.body.weight.device == device_or_meta


def test_a_string_is_one_name(device_or_meta):
    moved = to_device({"x": numbers(), "xy": numbers()}, device_or_meta, skip_keys="xy")
    assert moved["x"].device == device_or_meta
    assert moved["xy"].device == CPU


# `arrays=True`


@ARRAYS
def test_arrays_in_containers_become_tensors(make, device):
    (moved,) = to_device({"x": [make()]}, device, arrays=True)["x"]
    assert kind_of(moved) == (device, SINGLE)
    assert moved.tolist() == [0, 1, 2]


@ARRAYS
def test_arrays_in_containers_stay_by_default(make, device_or_meta):
    array = make()
    assert to_device([array, numbers()], device_or_meta)[0] is array


@ARRAYS
def test_an_array_alone_always_becomes_a_tensor(make, device):
    moved = to_device(make(), device)
    assert moved.device == device
    assert moved.tolist() == [0, 1, 2]


# `non_blocking=True`

ALONE_OR_IN_A_LIST = pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(lambda x: x, lambda x: x), (lambda x: [x], lambda batch: batch[0])],
    ids=["alone", "in a list"],
)


@ALONE_OR_IN_A_LIST
def test_non_blocking_does_not_wait_for_an_upload(wrap, unwrap, sim):
    source = numbers().pin_memory()
    before = transfer_counts()
    moved = to_device(wrap(source), sim[1], non_blocking=True)
    assert transfer_counts().waits == before.waits
    device_manager.synchronize(sim[1])
    assert unwrap(moved).tolist() == [1, 2, 3]


@ALONE_OR_IN_A_LIST
def test_by_default_a_pinned_source_is_free_at_once(wrap, unwrap, sim):
    source = numbers().pin_memory()
    moved = to_device(wrap(source), sim[1])
    source.zero_()
    assert unwrap(moved).tolist() == [1, 2, 3]


@ALONE_OR_IN_A_LIST
def test_a_result_on_the_cpu_is_always_finished(wrap, unwrap, device):
    moved = to_device(wrap(numbers().to(device)), CPU, non_blocking=True)
    assert unwrap(moved).tolist() == [1, 2, 3]
