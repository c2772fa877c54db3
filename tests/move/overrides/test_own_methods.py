"""The `to` and `_apply` methods that users wrote go first, and what they decide holds."""

import collections
import dataclasses
import types
import weakref

import pytest
import torch
from torch import nn

from placement import PlacementError, device_of, place, to_device
from tests.support import CPU, Box, numbers, start_simulator, warns_once


class Pinned(nn.Embedding):
    def _apply(self, fn, recurse=True):
        return self


def test_a_modules_to_sees_it_as_it_was(device_or_meta):
    class Lazy(nn.Linear):
        def to(self, device):
            return self if self.anchor.device == device else super().to(device)

    layer = Lazy(1, 1)
    layer.anchor = torch.empty(0)
    assert device_of(to_device(layer, device_or_meta)) == device_or_meta


def test_a_modules_apply_sees_it_as_it_was(device_or_meta):
    class Looking(nn.Linear):
        def _apply(self, fn, recurse=True):
            self.seen = {self.weight.device, self.table.device}
            return super()._apply(fn, recurse)

    layer = Looking(1, 1)
    layer.table = numbers()
    to_device(nn.Sequential(layer), device_or_meta)
    assert layer.seen == {CPU}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_part_that_apply_keeps_back_keeps_all_that_it_holds(dtype, device_or_meta):
    table, head = Pinned(4, 2), nn.Linear(2, 2)
    table.gain = head.gain = numbers()
    table.extras, table.gate = [nn.Linear(1, 1), nn.Parameter(numbers())], nn.ReLU()
    table.gate.slope = numbers()
    to_device(nn.ModuleList([table, head]), device_or_meta, dtype=dtype)
    kept = [table.weight, table.gain, table.extras[0].weight, table.extras[1], table.gate.slope]
    assert {(tensor.device, tensor.dtype) for tensor in kept} == {(CPU, torch.float32)}
    assert device_of(head) == device_or_meta


def test_a_part_that_to_keeps_back_keeps_its_attributes_and_optimizer_state(device):
    class Offloading(nn.Sequential):
        def to(self, device):
            self[1].to(device)
            return self

    model = Offloading(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].gain, model[1].gain = numbers(), numbers()
    optimizer = torch.optim.Adagrad(model.parameters())
    to_device((model, optimizer), device)
    assert [device_of(layer) for layer in model] == [CPU, device]
    assert [optimizer.state[layer.bias]["sum"].device for layer in model] == [CPU, device]


@pytest.mark.parametrize("as_a_child", [False, True])
def test_attributes_follow_weights_that_to_sends_elsewhere(as_a_child, sim):
    class Stubborn(nn.Linear):
        def to(self, device):
            return super().to(sim[0])

    layer = Stubborn(1, 1)
    layer.gain = numbers()
    to_device(nn.Sequential(layer) if as_a_child else layer, sim[1])
    assert device_of(layer) == sim[0]


@pytest.mark.parametrize("keep", [torch.Tensor.cpu, lambda t: t.to("cpu"), lambda t: t + 1])
def test_an_attribute_that_to_puts_on_the_cpu_stays_there(keep, device_or_meta):
    class Counting(nn.Linear):
        def to(self, device):
            self.lengths = keep(self.lengths)
            return super().to(device)

    layer = Counting(1, 1)
    layer.lengths, layer.forgotten = numbers(), numbers()
    to_device(layer, device_or_meta)
    assert (layer.lengths.device, layer.forgotten.device) == (CPU, device_or_meta)


def test_a_to_that_is_told_the_dtype_may_keep_float32(device_or_meta):
    class Rotary(nn.Linear):
        def to(self, device=None, dtype=None):
            super().to(device, dtype)
            self.frequencies = self.frequencies.float()
            return self

    layer = Rotary(1, 1)
    layer.register_buffer("frequencies", numbers())
    to_device(layer, device_or_meta, dtype=torch.bfloat16)
    assert (layer.weight.dtype, layer.frequencies.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("told", [False, True])
def test_an_attribute_that_to_only_moves_is_not_cast(told, device_or_meta):
    class Masked(nn.Linear):
        def to(self, device, *rest):
            self.mask = self.mask.to(device)
            return super().to(device, *rest)

    class Told(Masked):
        def to(self, *args):
            return super().to(*args)

    layer = (Told if told else Masked)(1, 1)
    layer.mask = numbers()
    to_device(layer, device_or_meta, dtype=torch.bfloat16)
    assert (layer.mask.device, layer.mask.dtype) == (device_or_meta, torch.float32)


@dataclasses.dataclass
class Space:
    device: object = CPU


class WithDest(Space):
    def to(self, dest):
        return Space(dest)


class WithDtypeFirst(Space):
    def to(self, dtype=None, device=None):
        return Space(device)


class WithRequiredDtype(Space):
    def to(self, dtype, device):
        return Space(device)


class WithKeywords(Space):
    def to(self, **kwargs):
        return Space(kwargs["device"])


class WithProperty:
    device = property(lambda self: CPU)

    def to(self, target):
        return Space(target)


@pytest.mark.parametrize(
    "kind", [WithDest, WithDtypeFirst, WithRequiredDtype, WithKeywords, WithProperty]
)
def test_other_signatures_count_on_an_object_with_a_device(kind, device_or_meta):
    assert to_device([kind()], device_or_meta)[0].device == device_or_meta


class Quantity(Box):
    def to(self, unit):
        raise AssertionError("this is no device")


class Frame(Box):
    def to(self, other):
        raise AssertionError("this is no device")


class Forwarding(Frame):
    def __getattr__(self, name):
        return getattr(vars(self)["x"], name)


@pytest.mark.parametrize(
    "thing",
    [
        Quantity(x=numbers(), device=CPU),
        Frame(x=numbers()),
        Frame(x=numbers(), device="left camera"),
        Forwarding(x=numbers()),
    ],
    ids=["a unit", "no device", "another kind of device", "a borrowed device"],
)
def test_a_to_that_takes_no_device_is_left_alone(thing, device_or_meta):
    assert to_device(thing, device_or_meta).x.device == device_or_meta


class Rows(Box):
    def to(self, device, dtype=None):
        self.rows = self.rows.to(device, dtype)
        return self


def test_a_datasets_to_is_called_on_a_copy(device_or_meta):
    class Resident(Rows, torch.utils.data.Dataset):
        pass

    dataset = Resident(rows=numbers())
    moved = to_device(dataset, device_or_meta, dtype=torch.float16)
    assert (moved.rows.device, moved.rows.dtype) == (device_or_meta, torch.float16)
    assert dataset.rows.device == CPU


def test_a_to_beside_a_finaliser_is_called_on_the_object_itself(device_or_meta):
    freed = []

    class Handle(Rows):
        def __del__(self):
            freed.append(1)

    handle = Handle(rows=numbers())
    assert to_device([handle], device_or_meta, dtype=torch.float16)[0] is handle
    assert (handle.rows.device, handle.rows.dtype) == (device_or_meta, torch.float16)
    assert freed == []


class PacksOnArrival(nn.Parameter):
    def to(self, *args, **kwargs):
        if self.is_floating_point():
            self.scale = self.data.abs().max()
            self.data = (self.data / self.scale * 127).char()
        return super().to(*args, **kwargs)


def quantising():
    model = nn.Module()
    model.weight = PacksOnArrival(numbers(), requires_grad=False)
    return model


def test_a_parameters_to_runs_even_where_it_is():
    assert to_device(quantising(), CPU).weight.tolist() == [42, 84, 127]


class Refusing(nn.Module):
    def to(self, device):
        raise ValueError("no")


def test_a_parameters_to_is_rolled_back():
    model = quantising()
    with pytest.raises(PlacementError, match="meta"):
        to_device([model, Watching(1, 1, device="meta")], CPU)
    assert model.weight.tolist() == [1, 2, 3]
    assert not hasattr(model.weight, "scale")


class Watching(nn.Linear):
    def _apply(self, fn, recurse=True):
        return super()._apply(fn, recurse)


class Strict(nn.Linear):
    def to(self, device, precision):
        return super().to(device, precision)


class GivingUp(nn.Linear):
    def to(self, device):
        self.bias = None
        self.tables.clear()
        raise NotImplementedError("\x1b[2J")


@pytest.mark.parametrize("kind", [Strict, GivingUp])
def test_a_childs_failing_to_earns_a_warning(kind, device_or_meta):
    model = nn.Sequential(kind(1, 1), kind(1, 1))
    model[0].tables, model[1].tables = [numbers()], [numbers()]
    with warns_once(r"^model\.0\.to\(device\) failed[^\x1b]*$"):
        to_device(model, device_or_meta)
    assert [parameter.device for parameter in model.parameters()] == [device_or_meta] * 4
    assert [layer.tables[0].device for layer in model] == [device_or_meta] * 2


def test_the_failing_to_of_a_modules_record_earns_a_warning(device_or_meta):
    layer = nn.Linear(1, 1)
    layer.space = dataclasses.make_dataclass("Record", [], namespace={"to": Refusing.to})()
    with warns_once(r"model\.space\.to"):
        assert device_of(to_device(layer, device_or_meta)) == device_or_meta


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_out_of_memory_or_ctrl_c_in_a_childs_to_rolls_back(error, device_or_meta):
    class Failing(nn.Linear):
        def to(self, device):
            raise error

    model = nn.Sequential(Failing(1, 1))
    model.table = numbers()
    with pytest.raises(error):
        to_device(model, device_or_meta)
    assert device_of(model) == CPU


class Writing(Box):
    """Moves `x` in whatever `find` picks out of it."""

    def to(self, device):
        self.find(self.inner)["x"] = self.find(self.inner)["x"].to(device)
        return self


@pytest.mark.parametrize(
    ("wrap", "find"),
    [
        (lambda fields: fields, lambda inner: inner),
        (collections.UserDict, lambda inner: inner),
        (lambda fields: [{"deep": fields}], lambda inner: inner[0]["deep"]),
        (lambda fields: (fields,), lambda inner: inner[0]),
        (lambda fields: types.SimpleNamespace(**fields), vars),
        (lambda fields: Rows(**fields), vars),
    ],
    ids=["dict", "UserDict", "nested", "in a tuple", "record", "a part with a to"],
)
def test_a_to_that_writes_into_its_containers_leaves_the_input(wrap, find, device_or_meta):
    batch = Writing(inner=wrap({"x": numbers()}), find=find, names=["a"], trainer=Box(x=numbers()))
    moved = to_device(batch, device_or_meta)
    assert (find(moved.inner)["x"].device, find(batch.inner)["x"].device) == (device_or_meta, CPU)
    assert moved.names is batch.names
    assert moved.trainer is batch.trainer
    assert to_device(moved, device_or_meta) is moved


def test_a_to_that_notes_the_device_in_a_dict_leaves_the_input(device_or_meta):
    class Noting(Box):
        def to(self, device):
            self.options["device"] = device

    batch = Noting(options={})
    assert to_device(batch, device_or_meta).options == {"device": device_or_meta}
    assert batch.options == {}


def test_a_to_that_builds_a_new_object_shares_what_it_left(device_or_meta):
    class Building(Box):
        def to(self, device):
            return Building(x=self.x.to(device), names=self.names)

    batch = Building(x=numbers(), names=(["a"], {}))
    assert to_device(batch, device_or_meta).names is batch.names


class Pipeline:
    def __init__(self):
        self.first, self.parts = nn.Linear(32, 32), {"second": Box(model=nn.Linear(32, 32))}
        self.schedule = Box(alphas=torch.tensor([0.9999]))
        self.record = types.SimpleNamespace(betas=torch.tensor([0.9999]))
        self.statistics = Rows(rows=numbers())

    def models(self):
        return [self.first, self.parts["second"].model]

    def to(self, *args):
        for part in (*self.models(), self.statistics):
            part.to(*args)
        return self


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_modules_behind_a_to_are_rolled_back(keep_parameters):
    start_simulator()
    start_simulator(memory=torch.sim.memory_allocated(1) + 6000, keep_parameters=keep_parameters)
    pipeline = Pipeline()
    with pytest.raises(torch.OutOfMemoryError, match=r'batch\.parts\["second"\]\.model\.weight'):
        to_device(pipeline, 1)
    assert device_of(pipeline.models()) == CPU


def test_modules_behind_a_to_keep_their_parameters(device_or_meta):
    pipeline = Pipeline()
    weight = pipeline.first.weight
    assert to_device(pipeline, device_or_meta).first.weight is weight
    assert weight.device == device_or_meta


@pytest.mark.parametrize("stays_on_the_cpu", [False, True])
def test_a_pipeline_is_cast_but_not_the_helpers_that_it_leaves(stays_on_the_cpu, device):
    moved = to_device(Pipeline(), CPU if stays_on_the_cpu else device, dtype=torch.bfloat16)
    assert {model.weight.dtype for model in moved.models()} == {torch.bfloat16}
    assert moved.statistics.rows.dtype == torch.bfloat16
    assert {moved.schedule.alphas.dtype, moved.record.betas.dtype} == {torch.float32}


def test_a_pipeline_needs_room_only_for_its_cast_weights():
    start_simulator()
    start_simulator(memory=torch.sim.memory_allocated(1) + 4400)
    assert to_device(Pipeline(), 1, dtype=torch.bfloat16).first.weight.dtype == torch.bfloat16


def test_a_placed_class_says_that_its_to_is_not_called(device_or_meta):
    @place(device_or_meta)
    class Placed(Rows):
        pass

    with warns_once(r"does not call .*Placed\.to.*function"):
        assert Placed(rows=numbers()).rows.device == device_or_meta


def test_the_to_of_a_placed_part_is_in_charge_inside_another(sim):
    @place(1)
    class Staying(nn.Linear):
        def to(self, device):
            return self

    model = place(1)(lambda: Outer(Staying(1, 1), nn.Linear(1, 1)))()
    assert [device_of(layer) for layer in model] == [CPU, sim[1]]


@place(1)
class Outer(nn.Sequential):
    pass


def test_a_to_that_demands_a_dtype_casts_nothing_unasked(device_or_meta):
    class Mixed(nn.Sequential):
        dtype = property(lambda self: self[0].weight.dtype)

        def to(self, dtype, device):
            return super().to(device, dtype)

    model = to_device(Mixed(nn.Linear(1, 1).half(), nn.LayerNorm(1)), device_or_meta)
    assert (model[1].weight.device, model[1].weight.dtype) == (device_or_meta, torch.float32)


class Careful(Box):
    def to(self, device, dtype=None):
        self.model.to(device, dtype)
        self.decoder.to(device, torch.float32)
        self.schedule.to(device)
        self.ids = self.ids.to(device, dtype)
        return self


def careful(**more):
    parts = {"model": nn.Linear(3, 1), "decoder": nn.BatchNorm1d(1), "ids": torch.tensor([257])}
    return Careful(**parts, schedule=Rows(rows=torch.tensor([0.9999])), **more)


def test_a_pipeline_that_takes_a_dtype_decides_what_bears_it(device_or_meta):
    pipeline = careful()
    pipeline.model(numbers()).backward()
    moved = to_device(pipeline, device_or_meta, dtype=torch.bfloat16)
    kept = moved.decoder.weight, moved.decoder.running_var, moved.schedule.rows
    assert {(tensor.device, tensor.dtype) for tensor in kept} == {(device_or_meta, torch.float32)}
    assert moved.model.weight.grad.dtype == moved.model.weight.dtype == torch.bfloat16
    assert moved.ids.dtype == torch.int64


def test_gradients_behind_a_to_that_takes_no_dtype_are_cast(device_or_meta):
    class Trainer(Box):
        def to(self, device):
            self.model.to(device)

    model = nn.Linear(3, 1)
    model(numbers()).backward()
    to_device(Trainer(model=model), device_or_meta, dtype=torch.bfloat16)
    assert model.weight.grad.dtype == torch.bfloat16


def test_a_pipelines_own_tensors_keep_their_dtype(device_or_meta):
    moved = to_device(careful(sigmas=numbers()), device_or_meta, dtype=torch.bfloat16)
    assert moved.sigmas.dtype == torch.float32


def test_an_object_that_notes_its_dtype_has_the_note_updated(device_or_meta):
    class Untold(Rows):
        def to(self, device):
            return super().to(device)

    moved = to_device(Untold(rows=numbers(), dtype=torch.float32), device_or_meta, dtype=torch.half)
    assert moved.dtype == moved.rows.dtype == torch.half


def test_methods_that_are_set_on_a_module_itself_count(device_or_meta):
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1))
    calls, plain_to = [], model.to
    model[0]._apply = lambda fn: model[0]
    model.to = lambda device: calls.append(device) or plain_to(device)
    to_device(model, device_or_meta)
    assert calls == [device_or_meta]
    assert [device_of(part) for part in model] == [CPU, device_or_meta]


def test_a_tensor_that_a_method_makes_is_not_taken_for_a_dead_one(device_or_meta):
    class Logging(nn.Sequential):
        def _apply(self, fn, recurse=True):
            self.total = sum(each.item() for each in [torch.zeros(1).cpu() for _ in range(100)])
            return super()._apply(fn, recurse)

    class Refilling(nn.Linear):
        def to(self, device):
            self.fresh = [torch.ones(2).to(device) for _ in range(100)]

    for _ in range(20):
        model = to_device(Logging(Refilling(1, 1)), device_or_meta)
        assert {tensor.device for tensor in model[0].fresh} == {device_or_meta}


def test_a_modules_record_finds_the_weights_moved(device_or_meta):
    @dataclasses.dataclass
    class Reference:
        weight: torch.Tensor

        def to(self, device):
            return Reference(self.weight.to(device))

    layer = nn.Linear(1, 1)
    layer.reference = Reference(layer.weight)
    assert to_device(layer, device_or_meta).reference.weight is layer.weight


class WithGains(nn.Module):
    """Its trained tensors are no parameters."""

    def __init__(self):
        super().__init__()
        self.gain = numbers().requires_grad_()
        self.register_buffer("shift", numbers().requires_grad_())
        self.gain.grad = numbers()

    def to(self, device):
        self.gain = self.gain.to(device)
        return super().to(device)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_trained_tensors_that_a_to_sends_keep_their_identity(dtype, device_or_meta):
    model = WithGains()
    gain, shift = model.gain, model.shift
    to_device(model, device_or_meta, dtype=dtype)
    assert model.gain is gain
    assert model.shift is shift
    assert {(t.device, t.dtype) for t in (gain, gain.grad)} == {(device_or_meta, torch.float32)}
    assert (shift.device, shift.dtype) == (device_or_meta, dtype or torch.float32)


def test_a_trained_tensor_that_torch_must_replace_is_replaced_everywhere():
    model = WithGains()
    model.listed, held = [model.gain], weakref.ref(model.gain)
    with warns_once("stale"):
        to_device(model, "meta")
    assert model.gain is model.listed[0] is not held()
    assert model.gain.is_meta


def test_a_buffer_that_is_kept_back_moves_for_a_module_that_also_holds_it(device_or_meta):
    table, head = Pinned(1, 1), nn.Linear(1, 1)
    table.register_buffer("counts", numbers())
    head.counts = table.counts
    to_device(nn.ModuleList([table, head]), device_or_meta)
    assert (table.counts.device, head.counts.device) == (CPU, device_or_meta)


def test_a_buffer_that_is_changed_between_two_sends_is_copied_again(device):
    class Revising(nn.BatchNorm1d):
        def to(self, device):
            self.running_mean.to(device)
            self.running_mean.add_(5)
            return super().to(device)

    assert to_device(Revising(1), device).running_mean.item() == 5


def test_a_copy_that_a_to_asks_for_is_its_own(device):
    class Keeping(nn.BatchNorm1d):
        def to(self, device):
            self.initial = self.running_mean.to(device, copy=True)
            return super().to(device)

    norm = to_device(Keeping(1), device)
    norm.running_mean.add_(1)
    assert norm.initial.item() == 0


def test_a_passed_module_inside_another_has_its_to_called_at_most_once(device_or_meta):
    class Counting(nn.Sequential):
        def to(self, device):
            calls.append(self)
            return super().to(device)

    calls, outer = [], Counting(Counting(nn.Linear(1, 1)))
    assert device_of(to_device([outer, outer[0]], device_or_meta)) == device_or_meta
    assert calls == [outer]


def test_the_methods_of_unregistered_modules_are_in_charge(device_or_meta):
    class Offloading(nn.Sequential):
        def to(self, device):
            self[1].to(device)

    model = nn.Module()
    model.parts = [Offloading(nn.Linear(1, 1), nn.Linear(1, 1)), nn.Sequential(Pinned(1, 1))]
    with warns_once(r"model\.parts\[0\]"):
        to_device(model, device_or_meta)
    assert [device_of(layer) for part in model.parts for layer in part] == [
        CPU,
        device_or_meta,
        CPU,
    ]


def test_a_to_may_write_to_what_its_own_copy_method_copies(device_or_meta):
    class Deep(Box):
        def __copy__(self):
            return Deep(inner=Box(**vars(self.inner)))

        def to(self, device):
            self.inner.x = self.inner.x.to(device)

    batch = Deep(inner=Box(x=numbers()))
    assert (to_device(batch, device_or_meta).inner.x.device, batch.inner.x.device) == (
        device_or_meta,
        CPU,
    )


def test_a_bound_method_follows_the_copy_that_its_to_moves(device_or_meta):
    class Reading(Rows):
        def read(self):
            return self.rows

    batch = Reading(rows=numbers())
    batch.reader = batch.read
    assert to_device(batch, device_or_meta).reader().device == device_or_meta


def test_a_dtype_that_is_noted_for_integers_or_under_keep_dtype_stays(device_or_meta):
    batch = {
        "ids": Rows(rows=torch.arange(2), dtype=torch.int64),
        "both": Rows(rows=numbers(), kept=Rows(rows=numbers(), dtype=torch.float32)),
    }
    moved = to_device(batch, device_or_meta, dtype=torch.half, keep_dtype="kept")
    assert (moved["ids"].dtype, moved["both"].kept.dtype) == (torch.int64, torch.float32)


def test_the_programs_own_function_mode_outlasts_a_move(device_or_meta):
    with torch.device("meta"):
        to_device(Watching(1, 1, device="cpu"), device_or_meta)
        assert torch.empty(1).is_meta


class DeviceOnly(nn.Sequential):
    def to(self, device):
        return super().to(device)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["passed", "a child"])
def test_a_buffer_that_its_apply_protects_is_not_rounded_on_the_way(wrap, device):
    class Rotary(nn.Module):
        def _apply(self, fn, recurse=True):
            exact = self.positions
            self.positions = exact.to(super()._apply(fn, recurse).positions.device)
            return self

    layer, rotary = nn.Linear(1, 1), Rotary()
    rotary.register_buffer("positions", torch.tensor([1001.0]))
    to_device(wrap(DeviceOnly(layer, rotary)), device, dtype=torch.bfloat16)
    assert (rotary.positions.device, rotary.positions.item()) == (device, 1001)
    assert layer.weight.dtype == torch.bfloat16


@dataclasses.dataclass
class Holding:
    part: object

    def to(self, device):
        return Holding(self.part.to(device))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["passed", "a child"])
@pytest.mark.parametrize("where_to", [0, 1])
def test_a_record_goes_where_its_modules_weights_went(where_to, wrap, sim):
    class Exact(nn.Sequential):
        def to(self, *args):
            super().to(*args)
            self[0].to(sim[where_to], torch.float32)

    layer = nn.Linear(1, 1)
    layer.record = Holding(numbers())
    to_device(wrap(Exact(layer, nn.Linear(1, 1))), 1, dtype=torch.bfloat16)
    assert layer.record.part.device == sim[where_to]


def kinds_of_state(optimizer):
    return [(state["sum"].device, state["sum"].dtype) for state in optimizer.state.values()]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_state_follows_a_module_that_a_records_to_moves(dtype, device_or_meta):
    model = nn.Module()
    model.record = Holding(nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.Adagrad(model.record.part.parameters())
    to_device((model, optimizer), device_or_meta, dtype=dtype)
    assert kinds_of_state(optimizer) == [(device_or_meta, torch.float32)]


def test_state_is_cast_with_a_part_that_is_kept_back(device_or_meta):
    class Offloading(nn.Sequential):
        def to(self, device):
            self[1].to(device)

    model = Offloading(nn.Embedding(1, 1), nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.Adagrad(model.parameters())
    to_device((model, optimizer), device_or_meta, dtype=torch.bfloat16)
    assert kinds_of_state(optimizer) == [(p.device, p.dtype) for p in model.parameters()]


@pytest.mark.parametrize("name", ["running_var", "table"])
def test_a_copy_that_a_to_writes_to_is_not_given_to_anyone_else(name, device):
    class Scaling(nn.BatchNorm1d):
        def to(self, device):
            self.doubled = getattr(self, name).to(device).mul_(2)
            return super().to(device)

    norm = Scaling(1)
    norm.table = torch.ones(1)
    to_device(norm, device)
    assert (getattr(norm, name).item(), norm.doubled.item()) == (1, 2)
