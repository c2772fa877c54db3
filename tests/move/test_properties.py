"""Random nested objects, read by code that shares nothing with the library's own walk."""

import collections
import dataclasses
import random
import types

import pytest
import torch

from placement import to_device
from tests.support import CPU, in_five_phases

Pair = collections.namedtuple("Pair", "first second")
Frozen = dataclasses.make_dataclass("Frozen", Pair._fields, frozen=True, eq=False)
Slotted = dataclasses.make_dataclass("Slotted", Pair._fields, slots=True, eq=False)


class Plain:
    def __init__(self, first, second):
        self.first, self.second = first, second


class Tagged(list):
    pass


HOLDERS = [
    *(Pair, Frozen, Slotted, Plain),
    *(lambda *parts, kind=kind: kind(parts) for kind in (list, tuple, Tagged, collections.deque)),
    *(
        lambda a, b, kind=kind: kind({"z": a, "a": b})
        for kind in (dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType)
    ),
]


def random_object(rng):
    dtypes = (torch.float32, torch.int64, torch.bool)
    pool = [(torch.randn(rng.randint(1, 3), 2) * 9).to(rng.choice(dtypes)) for _ in range(20)]
    pool += [1, "text", None]
    holders = rng.sample(HOLDERS, rng.randint(2, len(HOLDERS)))
    for _ in range(rng.randint(1, 40)):
        pool.append(rng.choice(holders)(rng.choice(pool), rng.choice(pool[-5:])))
    if rng.random() < 0.5:
        for thing in pool:
            if isinstance(thing, (list, collections.deque)):
                thing.append(rng.choice(pool))  # which may close a cycle
    return pool[-1]


def describe(root):
    """The graph in a form that compares equal for equal graphs, and everything in it."""
    things, numbers, lines = [root], {id(root): 0}, []
    for thing in things:
        if isinstance(thing, torch.Tensor):
            lines.append((thing.dtype, thing.tolist()))
            continue
        if isinstance(thing, collections.abc.Mapping):
            parts = list(thing.items())
        elif isinstance(thing, (list, tuple, collections.deque)):
            parts = list(enumerate(thing))
        elif hasattr(thing, "first"):
            parts = [("first", thing.first), ("second", thing.second)]
        else:
            lines.append(thing)
            continue
        for _, part in parts:
            if numbers.setdefault(id(part), len(things)) == len(things):
                things.append(part)
        lines.append((type(thing), [(key, numbers[id(part)]) for key, part in parts]))
    return lines, things


def devices(things):
    return {thing.device for thing in things if isinstance(thing, torch.Tensor)}


@pytest.mark.parametrize("seed", range(0, 200, 50))
def test_a_round_trip_changes_nothing_and_leaves_nothing_behind(seed, device):
    for rng in map(random.Random, range(seed, seed + 50)):
        original = random_object(rng)
        shape, things = describe(original)
        there = to_device(original, device, non_blocking=rng.random() < 0.5)
        back = to_device(there, "cpu")

        assert describe(there)[0] == describe(back)[0] == describe(original)[0] == shape
        assert list(map(id, describe(original)[1])) == list(map(id, things))
        assert devices(describe(there)[1]) <= {device}
        assert devices(things) | devices(describe(back)[1]) <= {CPU}
        for old, new in zip(things, describe(there)[1], strict=True):
            assert (old is new) == (not devices(describe(old)[1]))


def random_batch(rng):
    """Mostly what the short path takes, with parts that are shared under several names."""
    dtypes = (torch.float32, torch.float64, torch.int64)
    pool = [torch.ones(2, dtype=rng.choice(dtypes)) for _ in range(6)] + ["text"]
    holders = [
        lambda a, b: {"first": a, "z": b},
        lambda a, b: {"a": a, "data": b},
        Frozen,
        Slotted,
    ] * 6
    holders += [holder for holder in HOLDERS if holder is not Plain]
    for _ in range(rng.randint(1, 8)):
        pool.append(rng.choice(holders)(rng.choice(pool), rng.choice(pool[-3:])))
    return pool[-1]


@pytest.mark.parametrize("seed", range(0, 900, 300))
def test_the_short_path_agrees_with_the_five_phases_under_any_options(seed, device):
    def outcome(moved):
        lines, things = describe(moved)
        is_old = [any(thing is old for old in originals) for thing in things]
        return lines, [getattr(thing, "device", None) for thing in things], is_old

    names = ["first", "second", "a", "z", "data"]
    for rng in map(random.Random, range(seed, seed + 300)):
        batch, target = random_batch(rng), rng.choice([device, CPU])
        originals = describe(batch)[1]
        options = {
            "dtype": rng.choice([None, torch.bfloat16, torch.bfloat16]),
            "skip_keys": rng.sample(names, rng.randint(0, 1)),
            "keep_dtype": rng.sample(names, rng.randint(0, 2)),
        }
        expected = outcome(in_five_phases(batch, target, **options))
        assert outcome(to_device(batch, target, **options)) == expected
