"""What must stay the same object through a move, or still be found after it."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import functools
import queue
import threading
import weakref

import pytest
import torch
from torch import nn

from placement import device_of, to_device
from tests.support import CPU, Box, numbers, warns_once


class Mailbox(queue.Queue):
    pass


@pytest.mark.parametrize(
    "kind",
    [
        *(concurrent.futures.Future, queue.Queue, queue.LifoQueue, Mailbox),
        *(threading.Event, threading.Condition, asyncio.Queue, asyncio.Event, asyncio.Condition),
    ],
)
def test_what_others_wait_on_is_never_cloned(kind, device_or_meta):
    request = Box(x=numbers(), signal=kind())
    request.signal.payload = numbers()
    assert to_device(request, device_or_meta).signal is request.signal


def test_a_future_with_a_callback_into_its_holder_is_not_cloned(device_or_meta):
    class Request:
        def __init__(self):
            self.x, self.future = numbers(), concurrent.futures.Future()
            self.future.add_done_callback(self.on_done)

        def on_done(self, future):
            pass

    request = Request()
    to_device(request, device_or_meta).future.set_result(1)
    assert request.future.done()


def test_an_object_that_merely_holds_a_lock_moves(device_or_meta):
    assert (
        to_device(Box(x=numbers(), lock=threading.Lock()), device_or_meta).x.device
        == device_or_meta
    )


Item = dataclasses.make_dataclass("Item", ["value"], frozen=True)


@pytest.mark.parametrize("kind", [set, frozenset])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: frozenset([Item((x,))])])
@pytest.mark.parametrize("order", [1, -1], ids=["member first", "set first"])
def test_a_set_finds_a_member_that_is_held_elsewhere_too(order, wrap, kind, device_or_meta):
    item = Item(wrap(numbers()))
    member, [members] = to_device([item, [kind([item])]][::order], device_or_meta)[::order]
    assert member in members


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(maxsize=2)])
def test_a_cached_bound_method_follows_its_object(cache, device_or_meta):
    class Table:
        def __init__(self):
            self.rows, self.row = numbers(), cache(self.read)

        def read(self, number):
            return self.rows[number]

    table = Table()
    table.row(0)
    assert to_device(table, device_or_meta).row(0).device == device_or_meta
    assert table.row(1).device == CPU


def test_the_views_of_an_ordered_dict_keep_its_order(device_or_meta):
    ordered = collections.OrderedDict(short=numbers(1), long=numbers(2))
    ordered.move_to_end("short")
    items, values = to_device([ordered.items(), ordered.values()], device_or_meta)
    assert [key for key, _ in items] == ["long", "short"]
    assert list(map(len, values)) == [2, 1]


class Tapped(nn.Module):
    """Returns what a hook has put into `taps`."""

    def __init__(self, taps, hook):
        super().__init__()
        self.body, self.taps = nn.Identity(), taps
        self.body.register_forward_hook(hook)

    def forward(self, x):
        self.body(x)
        return self.taps["body"]


def store(taps, module, inputs, output):
    taps["body"] = output


class Recorder:
    def __init__(self, taps):
        self.taps = taps

    def __call__(self, module, inputs, output):
        self.taps["body"] = output


class Taps(dict):
    def record(self, module, inputs, output):
        self["body"] = output


def through_a_global(taps):
    return eval("lambda _, __, out: [TAPS.update(body=out) for _ in 'a'][0]", {"TAPS": taps})


HOOKS = {
    "closure": lambda taps: lambda _, __, out: taps.update(body=out),
    "default": lambda taps: lambda _, __, out, into=taps: into.update(body=out),
    "decorated": lambda taps: torch.no_grad()(lambda _, __, out: taps.update(body=out)),
    "global": through_a_global,
    "partial": lambda taps: functools.partial(store, taps),
    "callable object": Recorder,
    "method of its holder": lambda taps: Recorder(taps).__call__,
    "method of its own": lambda taps: taps.record,
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_still_fills_the_container_that_forward_reads(name, device):
    taps = Taps()
    model = Tapped(taps, HOOKS[name](taps))
    model(torch.zeros(1))
    for value, target in enumerate((device, CPU, device), 1):
        assert to_device(model, target).taps["body"].device == target
        assert model(torch.full((1,), value, device=target)).item() == value


def test_a_container_that_no_hook_names_is_copied(device_or_meta):
    class Reading(nn.Linear):
        def hook(self, module, inputs, output):
            return output + self.anchors[0]

    layer, anchors = Reading(1, 1), [numbers()]
    layer.anchors = anchors
    layer.register_forward_hook(layer.hook)
    layer.register_forward_hook(eval("lambda m, _, out: m.anchors[0]", {"anchors": anchors}))
    to_device(layer, device_or_meta)
    assert (layer.anchors[0].device, anchors[0].device) == (device_or_meta, CPU)


def test_a_replica_does_not_take_a_container_from_another_accelerator(sim):
    taps = {"body": numbers()}
    first, second = (Tapped(taps, Recorder(taps)) for _ in range(2))
    to_device(to_device(first, sim[1]), sim[0])
    with warns_once(r"model\.taps is shared with a module on sim:0"):
        to_device(second, sim[1])
    assert first.taps is taps
    assert [device_of(first), device_of(second)] == sim


def test_a_hooks_container_is_rolled_back(device_or_meta):
    class Interrupting(nn.Module):
        def to(self, device):
            raise KeyboardInterrupt

    taps = {"body": numbers()}
    with pytest.raises(KeyboardInterrupt):
        to_device(nn.Sequential(Tapped(taps, Recorder(taps)), Interrupting()), device_or_meta)
    assert taps["body"].device == CPU


@pytest.mark.parametrize(
    "refer", [lambda parent: parent, lambda parent: [parent], lambda parent: nn.Sequential(parent)]
)
def test_a_layer_does_not_drag_along_a_module_that_contains_it(refer, device_or_meta):
    parent = nn.ModuleList([nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1)])
    object.__setattr__(parent[0][0], "owner", refer(parent))
    to_device(parent[0], device_or_meta)
    assert [device_of(layer) for layer in parent] == [device_or_meta, CPU]


def test_a_second_name_for_a_registered_module_is_silent(device_or_meta):
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)))
    model.favourites, model[0][0].owners = [model[0][0]], [model]
    assert device_of(to_device(model, device_or_meta)) == device_or_meta


def test_unregistered_modules_move_with_one_warning(device_or_meta):
    live, average = nn.Linear(1, 1), nn.Linear(1, 1)
    average.source = [live, nn.Linear(1, 1)]
    with warns_once(r"model\.source\[0\].*1 more.*ModuleList.*skip_keys"):
        to_device(average, device_or_meta)
    assert device_of(average.source) == device_or_meta


def test_unregistered_modules_that_an_own_to_moves_are_silent(device_or_meta):
    class Careful(nn.Linear):
        def to(self, device):
            self.student[0].to(device)
            self.teacher[0].to("cpu")
            return super().to(device)

    model = Careful(1, 1)
    model.student, model.teacher = [nn.Linear(1, 1)], [nn.Linear(1, 1)]
    to_device(model, device_or_meta)
    assert (device_of(model.student), device_of(model.teacher)) == (device_or_meta, CPU)


class Extractor:
    def __init__(self, make_hook):
        self.body, self.taps = nn.Identity(), {}
        self.body.register_forward_hook(make_hook(self))

    def keep(self, module, inputs, output):
        self.taps = {"body": output}

    def to(self, device):
        self.body.to(device)
        self.taps.update({name: tap.to(device) for name, tap in self.taps.items()})
        return self

    def __call__(self, x):
        self.body(x)
        return self.taps["body"]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "make_hook", [lambda owner: Recorder(owner.taps), lambda owner: owner.keep]
)
def test_a_hook_behind_an_own_to_still_fills_what_is_read(make_hook, dtype, device):
    extractor = Extractor(make_hook)
    extractor(torch.zeros(1))
    assert to_device(extractor, device, dtype=dtype)(torch.ones(1, device=device)).item() == 1


class Scaling:
    def __init__(self, make_function=lambda self: None):
        self.gain, self.apply = numbers(), make_function(self)

    def times(self, x):
        return x * self.gain

    def to(self, device):
        self.gain = self.gain.to(device)
        return self


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "make", [lambda self: lambda x: self.times(x), lambda self: functools.partial(self.times)]
)
def test_an_object_whose_closure_names_it_moves_itself_in_place(make, dtype, device_or_meta):
    moved = to_device(Scaling(make), device_or_meta, dtype=dtype)
    result = moved.apply(numbers().to(device_or_meta, dtype))
    assert (result.device, result.dtype) == (device_or_meta, dtype or torch.float32)


def test_an_object_with_a_weak_finaliser_is_not_outlived_by_a_copy(device_or_meta):
    thing = Scaling()
    finaliser = weakref.finalize(thing, int)
    thing = to_device(thing, device_or_meta)
    assert finaliser.alive


def test_replicas_with_a_container_and_a_hook_each_keep_them(sim):
    for device in sim:
        taps = {"body": numbers()}
        assert to_device(Tapped(taps, Recorder(taps)), device).taps is taps


def test_a_container_that_lies_deeper_in_a_hook_is_copied(device_or_meta):
    taps = {"body": numbers()}
    context = Box(inner=Box(taps=taps))
    model = Tapped(taps, lambda _, __, out: context.inner.taps.update(body=out))
    assert to_device(model, device_or_meta).taps is not taps
    assert taps["body"].device == CPU
