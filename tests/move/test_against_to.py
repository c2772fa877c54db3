"""`to_device` against plain `.to`, on the modules of torch's own tests and on random ones."""

import copy
import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from placement import to_device
from tests.move.differential import differences, outputs, seeded, tensors_in

pytest.importorskip("expecttest")
with torch.backends.__allow_nonbracketed_mutation():  # or importing it would freeze torch's flags
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def forward(module, call, device, dtype):
    def moved(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    args, kwargs = tree_map_only(torch.Tensor, moved, (call.args, call.kwargs))
    try:
        return outputs(seeded(module, *args, **kwargs))
    except RuntimeError as error:  # no kernel for this dtype, which is then so for both
        return str(error)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_a_module_ends_as_with_plain_to(info, dtype, device, request):
    if info.is_lazy and "replaces" in request.node.name:
        pytest.skip("plain .to breaks a lazy module on such a device")
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
    )
    for sample in (samples[0], samples[-1]):
        made = sample.constructor_input
        ours, plain = (
            seeded(info.module_cls, *copy.deepcopy(made.args), **copy.deepcopy(made.kwargs))
            for _ in range(2)
        )
        assert to_device(ours, device, dtype=dtype) is ours
        plain.to(device, dtype)
        assert differences(ours, plain) == []
        call = sample.forward_input
        assert forward(ours, call, device, dtype) == forward(plain, call, device, dtype)
        assert differences(to_device(ours, "cpu"), plain.to("cpu")) == []


@dataclasses.dataclass
class Schedule:
    table: object


class ScheduleWithTo(Schedule):
    def to(self, device, dtype=None):
        return ScheduleWithTo(to_device(self.table, device, dtype=dtype))


class CastingItsTable(nn.Linear):
    def to(self, *args, **kwargs):
        self.table = self.table.to(*args, **kwargs)
        return super().to(*args, **kwargs)


class ApplyingToItsTable(nn.Linear):
    def _apply(self, fn, recurse=True):
        self.table = fn(self.table)
        return super()._apply(fn, recurse)


class OnlyMovingItsTable(nn.Linear):
    def to(self, device, **options):
        self.table = self.table.to(device)
        return super().to(device, **options)


def random_model(rng, depth=0):
    def table():
        dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.int64])
        return (torch.rand(3) * 1000).to(dtype)

    def attribute():
        thing = rng.choice([table, table, lambda: torch.rand(2).requires_grad_()])()
        if depth < 2 and rng.random() < 0.2:
            return [random_model(rng, depth + 1)]
        holders = [lambda x: x, lambda x: [x], lambda x: {"key": (x,)}, Schedule, ScheduleWithTo]
        return rng.choice(holders)(thing)

    model = rng.choice([nn.Linear, CastingItsTable, ApplyingToItsTable, OnlyMovingItsTable])(2, 2)
    model.table = torch.rand(3)
    for number in range(rng.randint(0, 3)):
        setattr(model, f"plain{number}", attribute())
        model.register_buffer(f"buffer{number}", table(), persistent=rng.random() < 0.5)
    for number in range(rng.randint(0, 2 - depth)):
        model.add_module(f"child{number}", random_model(rng, depth + 1))
    return model


@pytest.mark.filterwarnings("ignore:.*is not registered:placement.PlacementWarning")
@pytest.mark.parametrize("seed", range(40))
def test_every_attribute_has_the_dtype_and_value_that_to_gives(seed, device):
    def described(model):
        return {path: (t.dtype, t.detach().cpu().tolist()) for path, t in tensors_in(model)}

    ours, plain = (seeded(random_model, random.Random(seed)) for _ in range(2))
    to_device(ours, device, dtype=torch.bfloat16)
    assert described(ours) == described(plain.to(device, dtype=torch.bfloat16))
    assert {tensor.device for _, tensor in tensors_in(ours)} == {device}
