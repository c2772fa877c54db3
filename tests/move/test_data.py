import collections
import dataclasses
import enum
import functools
import logging
import pathlib
import sys
import traceback
import types

import numpy as np
import pytest
import torch
from torch import nn

from placement import (
    device_of,
    to_device,
    where,
)
from tests.move.data_cases import CASES
from tests.support import (
    CPU,
    Box,
    in_five_phases,
    numbers,
    start_simulator,
    warns_once,
)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Sparse CSR")
@pytest.mark.parametrize("move", [to_device, in_five_phases])
@pytest.mark.parametrize("name", CASES)
def test_data_arrives_whole_and_the_input_is_untouched(name, move, device_or_meta):
    if name == "sparse" and device_or_meta.type not in ("meta", "cuda"):
        pytest.skip("the device may have no sparse tensors")
    original, tensors, state = CASES[name]()
    before, state_before = tensors(original), state(original)
    moved = move(original, device_or_meta)

    assert type(moved) is type(original)
    assert state(moved) == state(original) == state_before
    assert all(a is b for a, b in zip(tensors(original), before, strict=True))
    for old, new in zip(before, tensors(moved), strict=True):
        assert (new.device, new.dtype, new.shape) == (device_or_meta, old.dtype, old.shape)
        assert new.is_meta or torch.equal(new.cpu(), old)
    assert device_of(moved) == device_or_meta
    assert move(moved, device_or_meta) is moved


def test_what_holds_no_tensor_rides_along(device_or_meta):
    class Length:
        def to(self, unit):
            raise AssertionError("this is no device")

    class Handle(Box):
        def __del__(self):
            pass

    def function():
        pass

    function.table = numbers()
    message = dataclasses.make_dataclass("Message", ["to"], frozen=True)
    dataset = torch.utils.data.TensorDataset(numbers())
    riders = [
        *("text", b"raw", bytearray(b"ab"), 1, 2.5, True, None, pathlib.PurePath("a/b")),
        *([], (), {}, set(), collections.OrderedDict(), range(4), slice(1, 2), {numbers(): 1}),
        *(
            enum.Enum("Split", "TRAIN").TRAIN,
            torch.Size([2]),
            torch.float16,
            CPU,
            torch.Generator(),
        ),
        *(np.arange(3), np.array(["a"]), np.float32(1), message("you"), message, Length()),
        *(len, function, functools.partial(max, numbers()), nn.ReLU, torch, iter([numbers()])),
        *(dataset, torch.utils.data.DataLoader(dataset), logging.getLogger(), Handle(x=numbers())),
    ]
    moved = to_device([numbers(), *riders], device_or_meta)
    assert moved[0].device == device_or_meta
    assert all(a is b for a, b in zip(moved[1:], riders, strict=True))


def test_sharing_and_cycles_survive(device_or_meta):
    ids, inner = numbers(), [numbers()]
    batch = {"ids": ids, "labels": ids, "equal": numbers(), "a": inner, "b": inner}
    for with_cycles in (False, True):
        if with_cycles:
            batch["root"] = batch
            batch["ring"] = ring = (inner,)
            inner.append((ring, batch))
        moved = to_device(batch, device_or_meta)
        assert moved["ids"] is moved["labels"] is not moved["equal"]
        assert moved["a"] is moved["b"] and moved["a"][0].device == device_or_meta
    assert moved["root"] is moved is moved["a"][1][1]
    assert moved["a"][1][0] is moved["ring"] and moved["ring"][0] is moved["a"]


def test_a_set_finds_its_moved_members(device_or_meta):
    record = dataclasses.make_dataclass("Record", ["pair"], frozen=True)
    for members in to_device(
        [{record((numbers(),))}, frozenset([record((numbers(),))])], device_or_meta
    ):
        (member,) = members
        assert member in members and member.pair[0].device == device_or_meta


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: Box(x=x)])
def test_deep_nesting_works_up_to_the_limit(wrap, device_or_meta):
    nested = functools.reduce(lambda inner, _: wrap(inner), range(1000), numbers())
    assert device_of(to_device(nested, device_or_meta)) == device_or_meta
    with pytest.raises(ValueError, match="more than 1000 levels"):
        to_device(wrap(nested), device_or_meta)


def test_sharing_does_not_multiply_the_work(device_or_meta):
    doubled = functools.reduce(lambda inner, _: [inner, inner], range(200), [numbers()])
    moved = to_device(doubled, device_or_meta)
    assert moved[0] is moved[1] and len(where(moved)) == 1


def test_a_tensor_at_the_end_of_a_long_list_is_found(device_or_meta):
    for move in (to_device, in_five_phases):
        moved = move([*range(1000), numbers()], device_or_meta)
        assert moved[-1].device == device_or_meta


def test_gradients_flow_back_through_a_move(device):
    weight = nn.Parameter(numbers())
    to_device({"w": weight}, device)["w"].sum().backward()
    assert weight.device == CPU and weight.grad.tolist() == [1, 1, 1]


def test_skip_keys_names_keys_attributes_and_fields(device_or_meta):
    shared, pair = numbers(), collections.namedtuple("Pair", "x meta")
    parts = [{"x": shared, "meta": [shared]}, Box(x=shared, meta=shared), pair(shared, shared)]
    parts.append(collections.UserDict(x=shared, meta=shared, data=shared))
    moved = to_device(parts, device_or_meta, skip_keys=["meta", "data"])
    assert moved[0]["meta"][0] is moved[1].meta is moved[2].meta is moved[3]["data"] is shared
    assert device_of([moved[0]["x"], moved[1].x, moved[2].x, moved[3]["x"]]) == device_or_meta
    assert to_device({"m": shared}, device_or_meta, skip_keys="meta")["m"] is not shared


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_dtype_casts_real_floats_only(device):
    others = [torch.tensor([50255]), torch.tensor([True]), numbers().to(torch.complex64)]
    moved = to_device(Box(x=[numbers()], others=others), device, dtype=torch.bfloat16)
    assert moved.x[0].dtype == torch.bfloat16 and moved.x[0].tolist() == [1, 2, 3]
    assert [t.dtype for t in moved.others] == [t.dtype for t in others]
    assert to_device(moved.x, device, dtype=torch.float32)[0].dtype == torch.float32
    quantized = [torch.quantize_per_tensor(numbers(), 0.5, 0, torch.qint8)]
    assert to_device(quantized, "cpu", dtype=torch.bfloat16) is quantized


@pytest.mark.parametrize("name", ["batch_encoding", "tensor_dict", "pyg_graph"])
def test_dtype_leaves_other_libraries_integers(name, device):
    original, tensors, _ = CASES[name]()
    moved = to_device(original, device, dtype=torch.bfloat16)
    expected = [torch.bfloat16 if t.is_floating_point() else t.dtype for t in tensors(original)]
    assert [tensor.dtype for tensor in tensors(moved)] == expected


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": torch.int64}, ValueError),
        ({"dtype": "half"}, TypeError),
        ({"skip_keys": 3}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        to_device([numbers()], "meta", **options)


class Boxes(dict):
    """Moves `x` in place, and keeps `lengths` on the CPU."""

    calls = 0

    def to(self, device):
        type(self).calls += 1
        self["x"] = self["x"].to(device)


def test_a_users_own_to_wins_and_runs_once_on_a_copy(device_or_meta, monkeypatch):
    monkeypatch.setattr(Boxes, "calls", 0)
    boxes = Boxes(x=numbers(), lengths=numbers())
    first, second = to_device(
        [boxes, boxes], device_or_meta, dtype=torch.float16, non_blocking=True
    )
    assert first is second and Boxes.calls == 1
    assert (first["x"].device, first["lengths"].device, boxes["x"].device) == (
        device_or_meta,
        CPU,
        CPU,
    )
    assert first["x"].dtype == first["lengths"].dtype == torch.float16
    assert to_device(first, device_or_meta) is first


def test_own_to_counts_with_star_args_and_no_tensor(device_or_meta):
    class Lazy:
        def to(self, *args):
            return args

    class Delegating(Box):
        def to(self, device):
            return to_device(self, device)

    assert to_device([Lazy()], device_or_meta) == [(device_or_meta,)]
    assert Delegating(x=numbers()).to(device_or_meta).x.device == device_or_meta


@pytest.mark.parametrize("error", [TypeError("a bug"), KeyError("k"), OSError(2, "gone")], ids=repr)
def test_an_error_keeps_its_type_and_gains_the_path(error):
    calls = []

    class Broken:
        def to(self, device):
            calls.append(device)
            raise error

    with pytest.raises(type(error)) as caught:
        to_device({"targets": [0, 1, 2, types.SimpleNamespace(boxes=Broken())]}, "meta")
    assert caught.value is error and len(calls) == 1
    assert 'batch["targets"][3].boxes' in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("count", [2, 40, 70])
def test_out_of_memory_names_the_tensor_and_frees_the_copies(count):
    device = start_simulator(memory=2**20)[1]
    held = torch.sim.memory_allocated(1)
    batch = {"small": [numbers() for _ in range(count)], "large": torch.ones(2**20)}
    with pytest.raises(torch.OutOfMemoryError, match=r'batch\["large"\] to sim:1') as caught:
        to_device(batch, device)
    assert caught.value.__traceback__ and torch.sim.memory_allocated(1) == held


def test_a_result_does_not_drag_its_model_along(device):
    model = to_device(nn.Linear(2, 2), device)
    result = Box(output=numbers().to(device), source=[model])
    with warns_once(r"batch\.source\[0\] \(a Linear\) stays"):
        fetched = to_device(result, "cpu")
        to_device(result, "cpu")
    assert (fetched.output.device, device_of(model)) == (CPU, device)
    assert to_device([result, model], "cpu")[0].source[0].weight.device == CPU


def test_a_result_is_always_safe_to_read(sim):
    source = numbers().pin_memory()
    there = to_device({"x": source}, 1)
    source.zero_()
    assert to_device(there, "cpu", non_blocking=True)["x"].tolist() == [1, 2, 3]
    assert to_device(there["x"], "cpu", non_blocking=True).tolist() == [1, 2, 3]


def test_a_to_that_delegates_survives_a_cycle(device_or_meta):
    class Node(Box):
        def to(self, device):
            return to_device(self, device)

    parent = Node(x=numbers())
    parent.child = Node(x=numbers(), parent=parent)
    assert device_of(to_device(parent, device_or_meta)) == device_or_meta


def test_changing_a_moved_graph_leaves_the_original(device_or_meta):
    original, _, _ = CASES["pyg_heterogeneous_graph"]()
    moved = to_device(original, device_or_meta)
    moved.y = moved["film"].x = numbers()
    assert "y" not in original and "x" not in original["film"]


def test_a_consolidated_tensordict_forgets_its_old_storage(sim):
    original = pytest.importorskip("tensordict").TensorDict({"a": numbers()}, [3]).consolidate()
    moved = to_device(original, 1)
    moved["a"].add_(5)
    assert (
        moved.to("cpu", non_blocking=False)["a"].tolist() == [6, 7, 8]
        and original.is_consolidated()
    )


def test_a_tensordict_with_a_skipped_key_claims_no_device(device_or_meta):
    original, _, _ = CASES["tensor_dict"]()
    moved = to_device(original, device_or_meta, skip_keys="next")
    assert (moved.device, moved["obs"].device, moved["next"].device) == (None, device_or_meta, CPU)


def test_dtype_reaches_a_module_that_a_users_to_moved(device):
    class Pipeline(Box):
        def to(self, device):
            self.model.to(device)

    weight = to_device(Pipeline(model=nn.Linear(2, 2)), device, dtype=torch.bfloat16).model.weight
    assert (weight.device, weight.dtype) == (device, torch.bfloat16)


class Unprintable:
    def __repr__(self):
        raise ZeroDivisionError


class Shouting:
    def __repr__(self):
        return "\x1b[2J"


class Failing:
    def to(self, device):
        raise OSError("no")


@pytest.mark.parametrize(
    "batch",
    [
        {"\x9b2J\u202e": Failing()},
        Box(**{"\x1b[2J\r": Failing()}),
        {Shouting(): Failing()},
        {Unprintable(): Failing()},
    ],
    ids=["key", "attribute", "repr", "failing repr"],
)
def test_the_path_in_an_error_is_plain_text(batch):
    with pytest.raises(OSError, match="while moving batch") as caught:
        to_device(batch, "meta")
    assert str(caught.value).replace("\n", "").isprintable()


@pytest.mark.parametrize("option", ["device_id", "dtype", "skip_keys"])
def test_a_failing_repr_does_not_replace_the_error_about_an_option(option):
    with pytest.raises(TypeError, match="<Unprintable>"):
        to_device([numbers()], **{option: Unprintable()})


def test_a_tensordict_that_claimed_no_device_is_on_one_after_a_move(device_or_meta):
    original = pytest.importorskip("tensordict").TensorDict({"a": numbers()}, [3])
    assert to_device(original, "cpu") is original
    assert to_device(original, device_or_meta).device == original.to(device_or_meta).device


@pytest.mark.parametrize("options", [(torch.float16,), (None, torch.float16)])
def test_options_are_taken_only_by_name(options):
    with pytest.raises(TypeError, match="by name"):
        to_device(numbers(), 0, *options)


def test_out_of_memory_in_the_cast_of_one_tensor_says_what_was_being_moved():
    device = start_simulator(memory=2**10)[1]
    with pytest.raises(torch.OutOfMemoryError, match="while moving tensor to sim:1"):
        to_device(torch.ones(2**20), device, dtype=torch.half)


def test_a_long_list_of_numbers_is_not_copied(device_or_meta):
    ids = list(range(100))
    assert to_device([ids, numbers()], device_or_meta)[0] is ids


def test_a_subclass_takes_its_attributes_along(device):
    class Tagged(torch.Tensor):
        pass

    tensor = numbers().as_subclass(Tagged)
    tensor.scale, tensor.there = numbers(), numbers().to(device)
    moved = to_device(tensor, device)
    assert moved.scale.device == device
    assert moved.there is tensor.there


def test_the_limit_on_nesting_holds_under_a_higher_recursion_limit():
    nested = functools.reduce(lambda inner, _: [inner], range(1001), numbers())
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        with pytest.raises(ValueError, match="more than 1000 levels"):
            to_device(nested, "meta")
    finally:
        sys.setrecursionlimit(before)
