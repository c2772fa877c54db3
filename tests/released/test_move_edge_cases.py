"""The table "Edge cases" in docs/moves.md, as of 1e00ae0.

pytest is set to make an error of any `PlacementWarning` that a test does not expect.
"""

import asyncio
import concurrent.futures
import functools
import gc
import logging
import queue
import signal
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from placement import PlacementError, device_manager, device_of, set_device, to_device
from placement.testing import transfer_counts
from tests.released.moving import (
    HALF,
    SINGLE,
    Failing,
    Record,
    WithoutFloat64,
    bytes_in_use,
    kind_of,
    layer_with,
    leave_room,
    manager_without_float64,
    tied,
    trained,
)
from tests.support import CPU, Box, numbers, start_simulator, warns_once

# Where tensors are looked for


def test_tensors_are_found_in_items_attributes_and_slots(device_or_meta):
    class Everything(list):
        __slots__ = ("__dict__", "in_a_slot")

    original = Everything([numbers()])
    original.in_a_slot, original.in_the_dict = numbers(), numbers()
    moved = to_device(original, device_or_meta)
    assert moved[0].device == device_or_meta
    assert moved.in_a_slot.device == device_or_meta
    assert moved.in_the_dict.device == device_or_meta


class Stream:
    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration


class Handle:
    def __del__(self):
        pass


NOT_SEARCHED = {
    "class": lambda: type("Config", (), {}),
    "function": lambda: lambda: None,
    "Python module": lambda: types.ModuleType("constants"),
    "iterator": Stream,
    "dataset": lambda: TensorDataset(numbers()),
    "loader": lambda: DataLoader(numbers()),
    "logger": lambda: logging.Logger("training"),
    "__del__": Handle,
    "future": concurrent.futures.Future,
    "queue": queue.Queue,
    "asyncio's queue": asyncio.Queue,
    "event": threading.Event,
    "thread": threading.Thread,
}


@pytest.mark.parametrize("name", NOT_SEARCHED)
def test_what_is_not_searched(name, device_or_meta):
    thing = NOT_SEARCHED[name]()
    thing.table = numbers()
    assert to_device([thing, numbers()], device_or_meta)[0] is thing
    assert thing.table.device == CPU


def test_dict_keys_are_not_searched(device_or_meta):
    key = numbers()
    ((moved_key, value),) = to_device({key: numbers()}, device_or_meta).items()
    assert moved_key is key
    assert value.device == device_or_meta


# A loader, dataset or generator passed alone


@pytest.mark.parametrize(
    "make",
    [NOT_SEARCHED["loader"], NOT_SEARCHED["dataset"], lambda: (x for x in numbers())],
    ids=["loader", "dataset", "generator"],
)
def test_a_source_of_batches_comes_back_unchanged(make, device_or_meta):
    source = make()
    with warns_once("prefetch"):
        assert to_device(source, device_or_meta) is source
    assert [device_of(batch) for batch in source] == [CPU] * 3


# How an object is copied


@pytest.mark.parametrize("base", [object, dict, list])
def test_a_copy_is_made_without_init(base, device_or_meta):
    calls = []

    class Counting(base):
        def __init__(self):
            calls.append("__init__")
            self.x = numbers()

    moved = to_device(Counting(), device_or_meta)
    assert calls == ["__init__"]
    assert type(moved) is Counting
    assert moved.x.device == device_or_meta


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], Record, lambda x: Box(x=x)])
def test_what_is_met_twice_is_one_object_afterwards(wrap, device_or_meta):
    shared = wrap(numbers())
    first, (second,) = to_device([shared, (shared,)], device_or_meta)
    assert first is second
    assert device_of(first) == device_or_meta


def test_cycles_are_kept(device_or_meta):
    parent = Box(x=numbers())
    parent.children = [{"parent": parent}]
    moved = to_device(parent, device_or_meta)
    assert moved.children[0]["parent"] is moved
    assert moved.x.device == device_or_meta


# Two views of one storage


def test_two_views_become_separate_tensors(device):
    whole = numbers()
    moved_whole, moved_part = to_device([whole, whole[:2]], device)
    moved_whole.zero_()
    assert moved_part.tolist() == [1, 2]


# A tensor under a `keep_dtype` name and another name


@pytest.mark.parametrize("names", [("kept", "alias"), ("alias", "kept")])
@pytest.mark.parametrize("make", [Box, layer_with])
def test_a_kept_tensor_is_cast_under_neither_name(make, names, device_or_meta):
    holder = make(**dict.fromkeys(names, numbers()))
    moved = to_device(holder, device_or_meta, dtype=HALF, keep_dtype="kept")
    assert {kind_of(moved.kept), kind_of(moved.alias)} == {(device_or_meta, SINGLE)}


# An optimizer's step count


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_count_stays_where_torch_keeps_it(fused, device_or_meta):
    model, optimizer = to_device(trained(fused=fused), device_or_meta)
    state = optimizer.state[model.weight]
    assert state["exp_avg"].device == device_or_meta
    assert state["step"].device == (device_or_meta if fused else CPU)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_count_does_so_in_a_state_dict_too(fused, device_or_meta):
    checkpoint = {"optimizer": trained(fused=fused)[1].state_dict()}
    state = to_device(checkpoint, device_or_meta, dtype=HALF)["optimizer"]["state"][0]
    assert kind_of(state["exp_avg"]) == (device_or_meta, HALF)
    assert kind_of(state["step"]) == (device_or_meta if fused else CPU, SINGLE)


# A device with no float64


def test_float64_becomes_float32_with_one_warning():
    manager = manager_without_float64()
    with warns_once("float64"):
        moved = manager.move_tensor_to_device([numbers().double(), numbers().double()])
        moved.append(manager.move_tensor_to_device(numbers().double()))
    assert set(map(kind_of, moved)) == {(manager.to_torch_device(0), SINGLE)}


def test_asking_for_float64_there_is_an_error(sim, tmp_path, monkeypatch):
    # Only the global manager's moves take `dtype=`, and it finds a vendor by its entry point.
    (metadata := tmp_path / "narrow-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: narrow\nVersion: 1\n")
    entry = f"narrow = {WithoutFloat64.__module__}:{WithoutFloat64.__name__}"
    (metadata / "entry_points.txt").write_text(f"[placement.vendors]\n{entry}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PLACEMENT_BACKEND", "narrow")
    device_manager.refresh()
    with pytest.raises(PlacementError, match="float64"):
        to_device(numbers(), 0, dtype=torch.float64)


# A module that a plain object only refers to


def test_a_module_that_an_object_refers_to_stays_with_one_warning(device):
    model = nn.Linear(1, 1).to(device)
    result = Box(output=numbers().to(device), model=model)
    with warns_once("model"):
        to_device(result, CPU)
        fetched = to_device(result, CPU)
    assert fetched.output.device == CPU
    assert fetched.model is model
    assert device_of(model) == device


@pytest.mark.parametrize(
    "wrap",
    [lambda model: (Box(model=model), model), lambda model: {"model": model}, Record],
    ids=["passed too", "in a container", "in a record"],
)
def test_such_a_module_moves_if_it_is_passed_or_owned(wrap, device_or_meta):
    model = nn.Linear(1, 1)
    to_device(wrap(model), device_or_meta)
    assert device_of(model) == device_or_meta


@pytest.mark.parametrize("wrap", [lambda parent: parent, lambda parent: [parent]])
def test_a_layer_does_not_take_a_module_that_contains_it(wrap, device_or_meta):
    layer, sibling = parent = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    vars(layer)["parent"] = wrap(parent)
    to_device(layer, device_or_meta)
    assert layer.weight.device == device_or_meta
    assert sibling.weight.device == CPU


# A parameter on XLA that is in a live graph or has weak references


@pytest.mark.parametrize("target", ["simulator", "meta"])
@pytest.mark.parametrize(
    "hold",
    [lambda model: model(torch.arange(5)), lambda model: weakref.ref(model[0].weight)],
    ids=["live graph", "weak reference"],
)
def test_a_parameter_that_torch_must_replace(hold, target):
    on_meta = target == "meta"
    device = torch.device("meta") if on_meta else start_simulator(keep_parameters=False)[1]
    model = tied()
    optimizer = torch.optim.Adagrad(model.parameters())
    _held = hold(model)
    with warns_once("stale"):
        to_device((model, optimizer), device)
    weight = model[0].weight
    assert weight.device == device
    assert model[1].weight is weight
    assert optimizer.param_groups[0]["params"][0] is weight
    assert optimizer.state[weight]["sum"].device == device


# Which containers a hook uses


def store(taps, module, inputs, output):
    taps["last"] = output


class Recorder(Box):
    def __call__(self, module, inputs, output):
        self.taps["last"] = output


HOOKS = {
    "closure": lambda taps: lambda _, __, out: taps.update(last=out),
    "globals": lambda taps: eval("lambda _, __, out: TAPS.update(last=out)", {"TAPS": taps}),
    "defaults": lambda taps: lambda _, __, out, into=taps: into.update(last=out),
    "partial": lambda taps: functools.partial(store, taps),
    "callable object": lambda taps: Recorder(taps=taps),
    "method": lambda taps: Recorder(taps=taps).__call__,
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_container_that_a_hook_uses_is_updated_in_place(name, device_or_meta):
    taps = {"last": numbers()}
    layer = layer_with(taps=taps)
    layer.register_forward_hook(HOOKS[name](taps))
    assert to_device(layer, device_or_meta).taps is taps
    assert taps["last"].device == device_or_meta


def test_nothing_deeper_in_a_hook_is_searched(device_or_meta):
    taps = {"last": numbers()}
    layer, context = layer_with(taps=taps), Box(inner=Box(taps=taps))
    layer.register_forward_hook(lambda _, __, out: context.inner.taps.update(last=out))
    assert to_device(layer, device_or_meta).taps is not taps
    assert taps["last"].device == CPU


# A TorchScript module's plain tensor attributes


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_modules_plain_tensors_are_not_found(device):
    scripted = to_device(torch.jit.script(layer_with(gain=numbers())), device)
    assert scripted.weight.device == device
    assert scripted.gain.device == CPU


# Nesting deeper than 1,000 levels


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: Box(x=x)], ids=["lists", "objects"])
def test_nesting_ends_at_1000_levels(wrap, device_or_meta):
    nested = functools.reduce(lambda inner, _: wrap(inner), range(1000), numbers())
    assert device_of(to_device(nested, device_or_meta)) == device_or_meta
    with pytest.raises(ValueError):
        to_device(wrap(nested), device_or_meta)


@pytest.mark.parametrize("kind", [TypeError, KeyError, OSError])
def test_any_other_error_keeps_its_type_and_gains_a_path(kind, device_or_meta):
    class Broken:
        def to(self, device):
            raise kind("no")

    with pytest.raises(kind, match=r'\["targets"\]\[1\]\.x') as caught:
        to_device({"targets": [0, Record(Broken())]}, device_or_meta)
    assert caught.type is kind


# Threads. The row only forbids, so this is what it leaves allowed.


def test_two_threads_may_move_a_model_each(device_or_meta):
    both_are_moving = threading.Barrier(2, timeout=60)

    class Meeting(nn.Linear):
        def to(self, device):
            both_are_moving.wait()
            return super().to(device)

    models = [Meeting(1, 1), Meeting(1, 1)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(to_device, models, [device_or_meta] * 2))
    assert device_of(models) == device_or_meta


# Memory during a move


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_old_data_is_kept_until_the_call_ends(keep_parameters):
    device, seen = start_simulator(keep_parameters=keep_parameters)[1], []

    class Watching(nn.Module):
        def to(self, target):
            seen.append(bytes_in_use(device))

    model = nn.Sequential(nn.Linear(64, 64, bias=False), Watching()).to(device)
    gc.collect()
    before = bytes_in_use(device)
    to_device(model, CPU)
    assert seen == [before]
    assert bytes_in_use(device) == before - model[0].weight.nbytes


def test_so_is_what_an_own_to_frees(sim):
    seen = []

    class Dropping(nn.Linear):
        def to(self, device):
            self.cache = None
            seen.append(bytes_in_use(sim[1]))
            return super().to(device)

    layer = Dropping(1, 1)
    layer.cache = torch.ones(1024, device=sim[1])
    gc.collect()
    before = bytes_in_use(sim[1])
    to_device(layer, sim[0])
    assert seen == [before]
    assert bytes_in_use(sim[1]) == before - 4096


# A cast that runs out of room


def filling_a_device(keep_parameters):
    """A model with room beside it for the casts of only two of its eight layers."""
    device = start_simulator(keep_parameters=keep_parameters)[1]
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8))).to(device)
    leave_room(device, model[0].weight.nbytes, keep_parameters=keep_parameters)
    return model, device


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_a_cast_fits_because_old_data_waits_on_the_host(keep_parameters):
    model, device = filling_a_device(keep_parameters)
    expected = [layer.weight.cpu().to(HALF).tolist() for layer in model]
    before = transfer_counts()
    to_device(model, device, dtype=HALF)
    assert transfer_counts().down > before.down
    assert {kind_of(layer.weight) for layer in model} == {(device, HALF)}
    assert [layer.weight.tolist() for layer in model] == expected


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_such_a_cast_is_still_put_back(keep_parameters):
    model, device = filling_a_device(keep_parameters)
    before = [layer.weight.tolist() for layer in model]
    with pytest.raises(KeyboardInterrupt):
        to_device(nn.Sequential(model, Failing(KeyboardInterrupt)), device, dtype=HALF)
    assert {kind_of(layer.weight) for layer in model} == {(device, SINGLE)}
    assert [layer.weight.tolist() for layer in model] == before


def test_old_data_that_the_user_refers_to_stays_on_the_device(sim):
    model = nn.Module()
    for number in range(8):
        model.register_buffer(f"table{number}", torch.ones(32, 32, device=sim[1]))
    held = model.table0
    leave_room(sim[1], held.nbytes)
    to_device(model, sim[1], dtype=HALF)
    assert kind_of(held) == (sim[1], SINGLE)
    assert set(map(kind_of, model.buffers())) == {(sim[1], HALF)}


def test_a_cast_on_the_cpu_holds_both_copies():
    seen = []

    class Watching(nn.Module):
        def to(self, device):
            seen.append((model[0].weight.dtype, old.expired()))

    model = nn.Sequential(nn.Linear(1, 1), Watching())
    old = StorageWeakRef(model[0].weight.untyped_storage())
    to_device(model, CPU, dtype=HALF)
    assert seen == [(HALF, False)]
    gc.collect()
    assert old.expired()


# Ctrl-C


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


class DuringCopies(TorchDispatchMode):
    """Calls `press` inside each copy, and counts the copies that begin and that end."""

    def __init__(self, press):
        super().__init__()
        self.press, self.begun, self.ended = press, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_a_copy = "copy" in func.__name__ and "shallow" not in func.__name__
        self.begun += is_a_copy
        if is_a_copy:
            self.press()
        result = func(*args, **(kwargs or {}))
        self.ended += is_a_copy
        return result


def test_ctrl_c_waits_for_the_tensor_that_is_being_copied(ctrl_c, device_or_meta):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(KeyboardInterrupt), DuringCopies(ctrl_c) as copies:
        to_device(model, device_or_meta)
    assert (copies.begun, copies.ended) == (1, 1)
    assert device_of(model) == CPU


def test_ctrl_c_waits_while_a_model_is_put_back(ctrl_c):
    model, device = filling_a_device(keep_parameters=True)
    failed = []

    class Last(nn.Module):
        def to(self, device):
            failed.append(True)
            raise KeyboardInterrupt

    def press_after_the_failure():
        if failed:
            failed.append(True)
            ctrl_c()

    with pytest.raises(KeyboardInterrupt), DuringCopies(press_after_the_failure):
        to_device(nn.Sequential(model, Last()), device, dtype=HALF)
    assert len(failed) > 1
    assert {kind_of(layer.weight) for layer in model} == {(device, SINGLE)}


def test_an_own_to_can_be_interrupted_at_once(ctrl_c, device_or_meta):
    went_on = []

    class Hanging(nn.Linear):
        def to(self, device):
            super().to(device)
            ctrl_c()
            went_on.append(True)

    layer = Hanging(1, 1)
    with pytest.raises(KeyboardInterrupt):
        to_device(layer, device_or_meta)
    assert went_on == []
    assert device_of(layer) == CPU


# `torch.compile`


@pytest.fixture
def graphs():
    """The graphs that torch has made of what was passed to `graphs.compile`."""

    class Graphs(list):
        def compile(self, function, **options):
            def backend(graph, inputs):
                self.append(graph)
                return graph

            return torch.compile(function, backend=backend, **options)

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def test_moves_of_plain_data_are_part_of_the_graph(graphs, device_or_meta):
    def step(x, batch):
        return to_device(x, device_or_meta), to_device(batch, device_or_meta)

    moved = graphs.compile(step, fullgraph=True)(numbers(), {"a": [numbers()], "b": (numbers(),)})
    assert device_of(moved) == device_or_meta
    assert len(graphs) == 1


def test_a_graph_is_compiled_again_when_an_id_means_another_device(graphs, sim):
    step = graphs.compile(lambda x: to_device(x) + 1, fullgraph=True)
    for device in sim:
        set_device(device)
        assert [step(numbers()).device for _ in range(2)] == [device] * 2
    assert len(graphs) == 2


def test_any_other_move_is_a_graph_break(graphs, sim):
    def step(x):
        return to_device(Box(x=x + 1), 1).x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):  # noqa: SLF001
        graphs.compile(step, fullgraph=True)(numbers())
    result = graphs.compile(step)(numbers())
    assert result.device == sim[1]
    assert result.tolist() == [3, 4, 5]
