"""What `dtype=` casts, what it leaves, and the room that it needs."""

import collections
import copy
import gc
import types

import numpy as np
import pytest
import torch
from torch import nn

from placement import device_of, place, prefetch, to_device, where
from tests.support import CPU, Box, numbers, start_simulator, warns_once

HALF, SINGLE = torch.bfloat16, torch.float32
Pair = collections.namedtuple("Pair", "image boxes")


class Moving(Box):
    def to(self, device):
        return Moving(**{name: to_device(value, device) for name, value in vars(self).items()})


@pytest.mark.parametrize("kind", [dict, collections.UserDict, Pair, Box, Moving])
def test_keep_dtype_moves_without_casting(kind, device_or_meta):
    batch = [kind(image=numbers(), boxes=[{"corners": numbers()}])]
    (moved,) = to_device(batch, device_or_meta, dtype=HALF, keep_dtype=["boxes", "data"])
    moved = Box(**moved) if isinstance(moved, collections.abc.Mapping) else moved
    assert (moved.image.dtype, moved.boxes[0]["corners"].dtype) == (HALF, SINGLE)
    assert device_of(moved) == device_or_meta


def test_keep_dtype_covers_arrays_objects_with_a_to_and_shared_tensors(device_or_meta):
    shared = numbers()
    batch = {"alias": shared, "image": numbers(), "kept": [np.ones(2, "f4"), Moving(x=numbers())]}
    batch["kept"] += [shared, batch]
    moved = to_device(batch, device_or_meta, dtype=HALF, keep_dtype="kept", arrays=True)
    assert {moved["kept"][0].dtype, moved["kept"][1].x.dtype, moved["alias"].dtype} == {SINGLE}
    assert moved["image"].dtype == HALF


class WithOwnTo(nn.ModuleDict):
    def to(self, *args):
        return super().to(*args)


class WithDeviceOnly(nn.ModuleDict):
    def to(self, device):
        return super().to(device)


@pytest.mark.parametrize("kind", [nn.ModuleDict, WithOwnTo, WithDeviceOnly])
def test_keep_dtype_names_a_modules_parts(kind, device_or_meta):
    model = kind({"body": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3)})
    model.positions = torch.arange(1000.0)
    model.norm(model.body(numbers(2, 3))).sum().backward()
    optimizer = torch.optim.Adagrad(model.parameters())
    to_device((model, optimizer), device_or_meta, dtype=HALF, keep_dtype=["norm", "positions"])
    gain = model.norm.weight
    kept = [gain, gain.grad, optimizer.state[gain]["sum"], model.norm.running_var, model.positions]
    assert {(tensor.device, tensor.dtype) for tensor in kept} == {(device_or_meta, SINGLE)}
    assert optimizer.state[model.body.weight]["sum"].dtype == model.body.weight.dtype == HALF


def test_keep_dtype_on_place_and_prefetch(device):
    @place(keep_dtype="bias")
    class Part(nn.Linear):
        pass

    (layer,) = place(device, dtype=HALF)(lambda: nn.Sequential(Part(1, 1)))()
    (batch,) = prefetch([Pair(numbers(), numbers())], device, dtype=HALF, keep_dtype="boxes")
    assert (layer.weight.dtype, layer.bias.dtype) == (HALF, SINGLE)
    assert (batch.image.dtype, batch.boxes.dtype) == (HALF, SINGLE)


def test_keep_dtype_takes_only_keys():
    with pytest.raises(TypeError, match="keep_dtype= takes a name"):
        to_device([numbers()], "meta", keep_dtype=True)


@pytest.mark.parametrize("wrap", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    ("kind", "options"), [("Adam", {}), ("Adam", {"fused": True}), ("NAdam", {}), ("ASGD", {})]
)
def test_a_state_dict_moves_as_its_optimizer_does(kind, options, wrap, device_or_meta):
    model = nn.Linear(3, 1)
    optimizer = getattr(torch.optim, kind)(model.parameters(), **options)
    model(numbers()).backward()
    optimizer.step()
    checkpoint = {"optimizer": wrap(copy.deepcopy(optimizer.state_dict()))}
    moved = to_device(checkpoint, device_or_meta, dtype=HALF)["optimizer"]
    expected = to_device(optimizer, device_or_meta, dtype=HALF).state_dict()

    def kinds(state_dict):
        return {name: (t.device, t.dtype) for name, t in state_dict["state"][0].items()}

    assert kinds(moved) == kinds(expected)


def test_a_loss_scale_is_never_cast(device_or_meta):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(numbers())
    scale = to_device({"scaler": scaler}, device_or_meta, dtype=torch.float16)["scaler"]._scale
    assert (scale.device, scale.dtype) == (device_or_meta, SINGLE)


def layers():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(20)))


def buffers():
    model = nn.Module()
    for number in range(20):
        model.register_buffer(f"table{number}", torch.randn(64, 64))
    return model


def trained():
    model = WithOwnTo({"body": layers()})
    model.body(torch.ones(64)).sum().backward()
    return model


def in_two_steps():
    class TwoSteps(nn.Sequential):
        def to(self, device=None, dtype=None):
            super().to(device)
            return super().to(dtype=dtype)

    return TwoSteps(layers())


def filling_a_device(make, **settings):
    """A model that leaves a tenth of its size free."""
    device = start_simulator(**settings)[1]
    gc.collect()
    before = torch.sim.memory_allocated(1)
    model = to_device(make(), device)
    size = torch.sim.memory_allocated(1) - before
    start_simulator(memory=before + int(size / 0.9), **settings)
    return model, device


def values(model):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    return [(t.device, t.dtype, t.cpu().tolist()) for t in tensors if t is not None]


@pytest.mark.parametrize("keep_parameters", [True, False])
@pytest.mark.parametrize("make", [layers, buffers, trained, in_two_steps])
def test_a_cast_fits_where_torchs_does(make, keep_parameters):
    model, device = filling_a_device(make, keep_parameters=keep_parameters)
    expected = [(device, HALF, torch.tensor(v).to(HALF).tolist()) for _, _, v in values(model)]
    assert values(to_device(model, device, dtype=HALF)) == expected


@pytest.mark.parametrize("keep_parameters", [True, False])
@pytest.mark.parametrize("make", [layers, buffers, trained])
def test_a_cast_on_a_full_device_is_still_all_or_nothing(make, keep_parameters):
    class Interrupting(nn.Module):
        def to(self, device):
            raise KeyboardInterrupt

    model, device = filling_a_device(make, keep_parameters=keep_parameters)
    before = values(model)
    with pytest.raises(KeyboardInterrupt):
        to_device(nn.Sequential(model, Interrupting()), device, dtype=HALF)
    assert values(model) == before


def test_an_old_buffer_that_the_user_holds_is_not_left_on_the_host():
    model, device = filling_a_device(buffers)
    held = model.table0
    to_device(model, device, dtype=HALF)
    assert (held.device, held.dtype) == (device, SINGLE)
    assert {(table.device, table.dtype) for table in model.buffers()} == {(device, HALF)}


def test_the_old_data_is_freed_without_the_garbage_collector(sim):
    model = to_device(trained(), 1)
    gc.collect()
    gc.disable()
    try:
        before = torch.sim.memory_allocated(1)
        to_device(model, CPU)
        assert before - torch.sim.memory_allocated(1) == 2 * 20 * 64 * 64 * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [layers, buffers])
def test_a_pipelines_cast_fits_where_torchs_does(make):
    class Pipeline(Box):
        def to(self, device):
            self.model.to(device)

    model, device = filling_a_device(make)
    to_device(Pipeline(model=model), device, dtype=HALF)
    assert {dtype for _, dtype, _ in values(model)} == {HALF}


def test_a_cast_with_an_optimizer_fits():
    def make():
        model = layers()
        return model, torch.optim.Adagrad(model.parameters())

    pair, device = filling_a_device(make)
    assert {row.dtype for row in where(to_device(pair, device, dtype=HALF)) if row.shape} == {HALF}


def test_what_the_user_also_holds_is_never_spilled():
    model, device = filling_a_device(buffers)
    held = list(model.buffers())
    with pytest.raises(torch.OutOfMemoryError):
        to_device(model, device, dtype=HALF)
    assert {(row.device, row.dtype) for row in where((model, held))} == {(device, SINGLE)}


def a_live_loss(model):
    return model(torch.ones(1, 64, device=model[0].weight.device, requires_grad=True)).sum()


def views_of_half_of_it(model):
    return [layer.weight.detach()[0] for layer in model[::2]]


def one_flat_buffer(model):
    weights = [weight.detach().cpu() for weight in model.parameters()]
    device = model[0].weight.device
    for weight in model.parameters():
        weight.data = torch.empty(0, device=device)
    for weight, part in zip(model.parameters(), torch.stack(weights).to(device), strict=True):
        weight.data = part


@pytest.mark.parametrize("keep_parameters", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: WithOwnTo({"body": model})])
@pytest.mark.parametrize(
    "share", [nn.Module.state_dict, a_live_loss, views_of_half_of_it, one_flat_buffer]
)
def test_a_cast_of_shared_storage_that_fails_is_undone(share, wrap, keep_parameters):
    class Interrupting(nn.Module):
        def to(self, device):
            raise torch.OutOfMemoryError

    model, device = filling_a_device(layers, keep_parameters=keep_parameters)
    before, held = values(model), share(model)
    addresses = [layer.weight.data_ptr() for layer in model[::2]]
    with pytest.raises(torch.OutOfMemoryError):
        to_device(nn.Sequential(wrap(model), Interrupting()), device, dtype=HALF)
    assert values(model) == before
    assert [layer.weight.data_ptr() for layer in model[::2]] == addresses
    del held


def test_a_loss_can_still_go_backward_after_a_cast_that_failed():
    model, device = filling_a_device(layers)
    loss = a_live_loss(model)
    with pytest.raises(torch.OutOfMemoryError):
        to_device(model, device, dtype=HALF)
    start_simulator()
    loss.backward()
    assert model[0].weight.grad.device == device


def test_a_weight_that_an_own_to_only_takes_a_cast_of_stays_on_the_device():
    class Sampling(nn.Sequential):
        def to(self, device, dtype=None):
            self.samples = [layer.weight.to(device, dtype) for layer in self]

    model, device = filling_a_device(layers)
    with pytest.raises(torch.OutOfMemoryError):
        to_device(Sampling(*model), device, dtype=HALF)
    assert device_of(model) == device


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_gradients_of_a_plain_model_survive_a_cast_on_a_full_device(keep_parameters):
    model, device = filling_a_device(lambda: trained().body, keep_parameters=keep_parameters)
    expected = [(device, HALF, torch.tensor(v).to(HALF).tolist()) for _, _, v in values(model)]
    assert values(to_device(model, device, dtype=HALF)) == expected


def test_a_cast_frees_the_old_data_without_the_garbage_collector(sim):
    model = to_device(trained(), 1)
    gc.collect()
    gc.disable()
    try:
        before = torch.sim.memory_allocated(1)
        to_device(model, 1, dtype=HALF)
        assert before - torch.sim.memory_allocated(1) == 20 * 64 * 64 * 4
    finally:
        gc.enable()


def test_keep_dtype_covers_a_part_that_has_the_same_name_inside(device_or_meta):
    batch = Box(meta=[{"meta": 1, "scale": numbers()}])
    moved = to_device(batch, device_or_meta, dtype=HALF, keep_dtype="meta")
    assert moved.meta[0]["scale"].dtype == SINGLE


def test_a_buffer_that_a_graph_has_saved_is_not_spilled():
    model, device = filling_a_device(buffers)
    gain = torch.ones(1, device=device, requires_grad=True)
    loss = (gain * model.table0).sum()
    to_device(model, device, dtype=HALF)
    loss.backward()
    assert gain.grad.device == device


def test_a_cast_beside_a_held_state_dict_fits_where_the_gradients_make_room():
    model, device = filling_a_device(lambda: trained().body)
    held = model.state_dict()
    assert to_device(model, device, dtype=HALF)[0].weight.dtype == HALF
    assert device_of(held) == device


def test_keep_dtype_holds_through_a_to_that_asks_for_a_memory_format(device_or_meta):
    class ChannelsLast(nn.ModuleDict):
        def to(self, *args):
            return super().to(*args, memory_format=torch.channels_last)

    model = ChannelsLast({"kept": nn.Conv2d(2, 2, 2), "cast": nn.Conv2d(2, 2, 2)})
    to_device(model, device_or_meta, dtype=HALF, keep_dtype="kept")
    assert [weight.dtype for weight in model.parameters()] == [SINGLE, SINGLE, HALF, HALF]
    assert model.kept.weight.is_contiguous(memory_format=torch.channels_last)
    assert device_of(model) == device_or_meta


def test_an_integer_key_is_a_name_in_any_mapping(device_or_meta):
    batch = types.MappingProxyType({0: numbers()})
    assert to_device(batch, device_or_meta, dtype=HALF, keep_dtype=[0])[0].dtype == SINGLE


class Stepped(Box):
    def to(self, device, dtype=None):
        self.image, self.step = self.image.to(device, dtype), self.step.to(device)
        return self


class ByKeywords(Stepped):
    def to(self, device, **options):
        return super().to(device, **options)


class Around(Box):
    def to(self, device):
        return Around(batch=self.batch.to(device))


@pytest.mark.parametrize("kind", [Stepped, ByKeywords])
@pytest.mark.parametrize("holder", [Box, Around])
def test_a_to_that_takes_a_dtype_decides_alone(holder, kind, device):
    batch = kind(image=numbers(), step=torch.tensor([999.0]))
    moved = to_device(holder(batch=batch), device, dtype=HALF).batch
    assert (moved.image.dtype, moved.step.item(), device_of(moved)) == (HALF, 999, device)
    assert batch.image.dtype == SINGLE


def test_a_pipeline_whose_to_takes_a_dtype_decides_alone(device_or_meta):
    class Pipeline(Box):
        def to(self, device, dtype=None):
            self.unet.to(device, dtype), self.decoder.to(device)

    moved = to_device(
        Pipeline(unet=nn.Linear(1, 1), decoder=nn.Linear(1, 1)), device_or_meta, dtype=HALF
    )
    assert (moved.unet.weight.dtype, moved.decoder.weight.dtype) == (HALF, SINGLE)


def test_the_state_of_an_optimizer_that_a_module_holds_follows_the_weights(device_or_meta):
    model = nn.Linear(2, 2)
    model.optimizer = torch.optim.Adagrad(model.parameters())
    to_device(model, device_or_meta, dtype=HALF)
    assert model.optimizer.state[model.weight]["sum"].dtype == HALF


def each_data(convert):
    def cast(model):
        for weight in model.parameters():
            weight.data = convert(weight.data)

    return cast


CASTS = {
    "half": nn.Module.half,
    "type": lambda model: model.type(torch.half),
    "to another dtype": lambda model: nn.Module.to(model, torch.half),
    "data.to": each_data(lambda data: data.to(torch.half)),
    "type_as": each_data(lambda data: data.clone().type_as(data.new_empty(0, dtype=torch.half))),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("dtype", [None, torch.half])
def test_keep_dtype_holds_however_a_modules_own_to_casts(dtype, cast, device):
    class Casting(nn.ModuleDict):
        def to(self, device):
            CASTS[cast](super().to(device))

    model = Casting({"body": nn.Linear(3, 3), "norm": nn.Linear(3, 3)})
    before = model.norm.weight.tolist()
    to_device(model, device, dtype=dtype, keep_dtype="norm")
    assert (model.body.weight.dtype, model.norm.weight.dtype) == (torch.half, SINGLE)
    assert (model.norm.weight.tolist(), device_of(model)) == (before, device)


def test_keep_dtype_holds_inside_an_object_whose_to_casts_everything(device):
    class Casting(Box):
        def to(self, *args):
            return Casting(**{name: value.to(*args) for name, value in vars(self).items()})

    batch = Casting(image=numbers(), step=torch.tensor([999.0]))
    moved = to_device(batch, device, dtype=HALF, keep_dtype="step")
    assert (moved.image.dtype, moved.step.item(), device_of(moved)) == (HALF, 999, device)


def test_a_weight_is_cast_though_plain_attributes_hold_it_too(device_or_meta):
    model, twin = nn.Linear(1, 1), nn.Linear(1, 1)
    twin.weight, model.listed = model.weight, [model.bias, twin]
    with warns_once("not registered"):
        to_device(model, device_or_meta, dtype=HALF)
    assert [t.dtype for t in (model.weight, model.bias, twin.bias)] == [HALF, HALF, SINGLE]


@pytest.mark.parametrize("dtype", [None, HALF])
def test_a_childs_to_casts_nothing_since_torch_would_not_call_it(dtype, device):
    class Child(nn.Linear):
        def to(self, device=None, dtype=SINGLE):
            self.table = self.table.to(device).half()
            return super().to(device, dtype)

    model = nn.Sequential(Child(1, 1)).double().half()
    model[0].table = torch.tensor([2049.0])
    to_device(model, device, dtype=dtype)
    assert (model[0].weight.dtype, model[0].table.item()) == (dtype or torch.half, 2049)


def test_an_agents_own_tensors_keep_their_dtype(device_or_meta):
    class Agent:
        def __init__(self):
            self.device, self.net, self.noise = CPU, nn.Linear(1, 1), Box(sigmas=numbers())

    passed = Agent()
    to_device((passed, passed.net), device_or_meta, dtype=HALF)
    for agent in (passed, place(device_or_meta, dtype=HALF)(lambda: Agent())()):
        assert (agent.net.weight.dtype, agent.noise.sigmas.dtype) == (HALF, SINGLE)
        assert agent.noise.sigmas.device == device_or_meta


def test_a_childs_to_may_compute_in_another_dtype(device):
    class Rotary(nn.Module):
        def to(self, device):
            self.table = (self.step.float() * 333).cos()
            self.limit = self.step.new_tensor([999.0])

    model = nn.Sequential(child := Rotary())
    child.register_buffer("step", torch.tensor([3.0]))
    child.table, child.limit = torch.zeros(1), torch.tensor([999.0])
    to_device(model, device, dtype=HALF)
    assert (child.table.item(), child.limit.item()) == (pytest.approx(0.99965, abs=1e-4), 999)


def test_keep_dtype_holds_against_a_wider_cast_and_a_table_that_is_made_again(device):
    class Widening(nn.Linear):
        def to(self, device, dtype=None):
            self.table = torch.tensor([999.0]).to(device, dtype)
            self.bias.data = super().to(device).bias.data.float()

    model = Widening(1, 1).half()
    model.table = torch.tensor([999.0])
    to_device(model, device, dtype=HALF, keep_dtype=["table", "bias"])
    assert (model.table.item(), model.bias.dtype, device_of(model)) == (999, torch.half, device)


def test_a_records_tensors_beside_a_model_keep_their_dtype(device_or_meta):
    sampler = types.SimpleNamespace(net=nn.Linear(1, 1), steps=numbers())
    moved = to_device(sampler, device_or_meta, dtype=HALF)
    assert (moved.net.weight.dtype, moved.steps.dtype) == (HALF, SINGLE)


def time_step():
    return torch.tensor([999.0])


Held = collections.namedtuple("Held", "net step")


@pytest.mark.parametrize("hold", [lambda t: [t], lambda t: {0: t}, lambda t: (t,)])
def test_a_childs_cast_is_undone_inside_its_containers_too(hold, device):
    class Child(nn.Linear):
        def to(self, *arguments, **options):
            self.steps = hold(self.steps[0].to(self.weight))
            return self

    child = Child(1, 1)
    child.steps = hold(time_step())
    to_device(nn.Sequential(child), device, dtype=torch.bfloat16)
    assert (child.steps[0].item(), child.steps[0].device) == (999, device)


def test_a_named_tensor_is_kept_though_an_own_method_goes_through_a_wider_dtype(device):
    class Widening:
        def to(self, device, dtype=None):
            self.steps = [self.steps[0].double().to(device, dtype)]
            return self

    owner = Widening()
    owner.steps = [time_step()]
    (step,) = to_device(owner, device, dtype=torch.bfloat16, keep_dtype="steps").steps
    assert (step.item(), step.dtype) == (999, torch.float32)


def test_a_table_that_is_a_view_and_also_a_buffer_keeps_its_dtype(device):
    model = nn.Module()
    model.table = time_step().unsqueeze(1)
    model.register_buffer("cached", model.table[None])
    to_device(model, device, dtype=torch.bfloat16)
    assert (model.table.item(), model.cached.dtype) == (999, torch.bfloat16)


def test_what_a_named_tuple_holds_beside_a_model_keeps_its_dtype(device):
    moved = to_device(Held(nn.Linear(1, 1), time_step()), device, dtype=torch.bfloat16)
    assert (moved.step.item(), moved.net.weight.dtype) == (999, torch.bfloat16)
