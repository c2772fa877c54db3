"""The plan's rules, as tables. The goal is a device that need not exist, and nothing is moved."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from placement import PlacementError
from placement._core.device import Device
from placement._move.options import checked_options
from placement._move.plan import make_plan
from placement._move.request import Request
from placement._move.rules.tensors import Mover
from tests.support import CPU, Box, numbers

THERE = torch.device("ipu", 3)
HALF, SINGLE = torch.bfloat16, torch.float32
COPY, IN_PLACE, OWN = Mover.COPY, Mover.IN_PLACE, Mover.OWN_METHOD


def plan_for(root, device=THERE, dtype=None, skip_keys=(), keep_dtype=(), arrays=False):
    target = Device.of_no_vendor(device)
    options = checked_options(target, dtype, False, skip_keys, keep_dtype, arrays)
    request = Request.to(target, [root], options)
    return make_plan(request.walk(), request)


def module(kind=nn.Module, buffers=(), **parts):
    made = kind()
    for name, part in parts.items():
        (made.register_buffer if name in buffers else made.__setattr__)(name, part)
    return made


def weight(grad=False):
    made = nn.Parameter(numbers())
    made.grad = numbers() if grad else None
    return made


def with_adagrad(model, *, with_it=True):
    optimizer = torch.optim.Adagrad(model.parameters())
    return {"model": model, "optimizer": optimizer} if with_it else optimizer


def tied(first, second):
    shared = weight()
    return module(a=module(first, w=shared), b=module(second, w=shared))


class WithTo(nn.Module):
    def to(self, device):
        raise AssertionError("a plan calls nothing")


class WithApply(nn.Module):
    def _apply(self, fn, recurse=True):
        raise AssertionError("a plan calls nothing")


@dataclasses.dataclass
class Moving:
    x: object = None
    to = WithTo.to


STATE = 'batch["optimizer"].state[batch["model"].w]'
# What is moved, the options, and for each tensor that changes: who moves it, and its new dtype.
TENSORS = {
    "data is copied": ([numbers()], {}, {"batch[0]": (COPY, SINGLE)}),
    "what is there stays": ([numbers()], {"device": CPU}, {}),
    "only real floats are cast": (
        {"x": numbers(), "ids": torch.arange(2), "z": torch.tensor(1j)},
        {"dtype": HALF},
        {
            'batch["x"]': (COPY, HALF),
            'batch["ids"]': (COPY, torch.int64),
            'batch["z"]': (COPY, torch.complex64),
        },
    ),
    "a skipped key stays": ({"x": [numbers()]}, {"skip_keys": "x"}, {}),
    "a kept key only moves": (
        {"x": [numbers()]},
        {"dtype": HALF, "keep_dtype": "x"},
        {'batch["x"][0]': (COPY, SINGLE)},
    ),
    "a kept key that is there stays": (
        {"x": numbers()},
        {"device": CPU, "dtype": HALF, "keep_dtype": "x"},
        {},
    ),
    "a bare parameter is data": ([weight(grad=True)], {}, {"batch[0]": (COPY, SINGLE)}),
    "a weight keeps its identity, and takes its gradient": (
        module(w=weight(grad=True)),
        {"dtype": HALF},
        {"model.w": (IN_PLACE, HALF), "model.w.grad": (IN_PLACE, HALF)},
    ),
    "buffers and attributes are copied": (
        module(buffers="b", b=numbers(), a=[numbers()]),
        {},
        {"model.b": (COPY, SINGLE), "model.a[0]": (COPY, SINGLE)},
    ),
    "a trained attribute keeps its identity": (
        module(a=numbers().requires_grad_()),
        {},
        {"model.a": (IN_PLACE, SINGLE)},
    ),
    "a module's helper stays": (module(helper=Box(x=numbers())), {}, {}),
    "a template on meta stays": (module(a=numbers().to("meta")), {}, {}),
    "a skipped weight stays under any name": (
        module(w=(skipped := weight()), listed=[skipped]),
        {"skip_keys": "w"},
        {},
    ),
    "a skipped buffer moves under another name": (
        module(buffers="b", b=(skipped := numbers()), a=skipped),
        {"skip_keys": "b"},
        {"model.a": (COPY, SINGLE)},
    ),
    "an own to moves its weights": (module(WithTo, w=weight()), {}, {"model.w": (OWN, SINGLE)}),
    "a child's own to does not": (
        module(child=module(WithTo, w=weight())),
        {},
        {"model.child.w": (IN_PLACE, SINGLE)},
    ),
    "a child's own _apply does": (
        module(child=module(WithApply, w=weight())),
        {},
        {"model.child.w": (OWN, SINGLE)},
    ),
    "a weight that a plain module shares is ours": (
        tied(WithApply, nn.Module),
        {},
        {"model.a.w": (IN_PLACE, SINGLE)},
    ),
    "an object with a to is not entered": ([Moving(numbers())], {}, {}),
    "an optimizer alone moves its state, but not its count": (
        with_adagrad(module(w=weight()), with_it=False),
        {},
        {'optimizer.state[<parameter 0>]["sum"]': (COPY, SINGLE)},
    ),
    "state goes with its parameter": (
        with_adagrad(module(w=weight())),
        {"dtype": HALF, "keep_dtype": "w"},
        {'batch["model"].w': (IN_PLACE, SINGLE), f'{STATE}["sum"]': (COPY, SINGLE)},
    ),
    "state stays with a skipped parameter": (
        with_adagrad(module(w=weight())),
        {"skip_keys": "w"},
        {},
    ),
}


@pytest.mark.parametrize(("root", "options", "expected"), TENSORS.values(), ids=TENSORS)
def test_who_moves_each_tensor(root, options, expected):
    plan = plan_for(root, **options)
    steps = {plan.paths.of(t): (s.mover, s.goal.dtype_for(t)) for t, s in plan.steps.items()}
    assert steps == expected
    assert {step.goal.device for step in plan.steps.values()} <= {options.get("device", THERE)}


# What is moved, and whose methods are called: objects' `to`, modules' `to`, `_apply`, and late.
METHODS = {
    "a plain module": (module(w=weight()), ([], [], [], [])),
    "an object": ([Moving()], (["batch[0]"], [], [], [])),
    "a module that is passed": ([WithTo()], ([], ["batch[0]"], [], [])),
    "any module's _apply": (module(a=WithApply()), ([], [], ["model.a"], [])),
    "a child's to": (module(a=WithTo()), ([], [], [], ["model.a"])),
    "a child inside another to": (module(WithTo, a=WithTo()), ([], ["model"], [], [])),
    "a module's record": (module(a=Moving()), ([], [], [], ["model.a"])),
    "an unregistered module": (module(a=[WithTo()]), ([], ["model.a[0]"], [], [])),
}


@pytest.mark.parametrize(("root", "expected"), METHODS.values(), ids=METHODS)
def test_whose_methods_are_called(root, expected):
    plan = plan_for(root)
    objects, with_to, with_apply, _, late = plan.methods
    called = (objects, with_to, with_apply, late)
    assert tuple(list(map(plan.paths.of, things)) for things in called) == expected


def agent():
    made = Box(device=CPU, policy=module(w=weight()), critic=module(w=weight()))
    return made, made.policy


REFUSALS = {
    "on the meta device": module(w=nn.Parameter(numbers().to("meta"))),
    "spread over devices": module(type("FSDPModule", (nn.Module,), {}), w=weight()),
    "has one `device`": agent(),
}


@pytest.mark.parametrize(("reason", "root"), REFUSALS.items(), ids=REFUSALS)
def test_what_is_refused(reason, root):
    with pytest.raises(PlacementError, match=reason):
        plan_for(root)


@pytest.mark.parametrize(
    ("root", "arrays", "count"),
    [(np.ones(1), False, 1), ([np.ones(1)], False, 0), ([np.ones(1), np.array(["a"])], True, 1)],
)
def test_which_arrays_become_tensors(root, arrays, count):
    assert len(plan_for(root, arrays=arrays).arrays) == count


@pytest.mark.parametrize(("wrap", "count"), [(lambda x: x, 1), (collections.OrderedDict, 0)])
def test_which_views_stay_tied(wrap, count):
    assert len(plan_for(wrap(tied(nn.Module, nn.Module).state_dict())).tied) == count
