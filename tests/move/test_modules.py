import copy
import dataclasses
import weakref

import pytest
import torch
from torch import nn

from placement import PlacementError, PlacementWarning, device_manager, device_of, to_device, where
from tests.support import CPU, numbers, start_simulator, transfers_during, warns_once


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def step(model, optimizer):
    tokens = torch.arange(5, device=model[0].weight.device)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens), tokens.flip(0))
    loss.backward()
    optimizer.step()
    device_manager.mark_step()
    return loss.item()


def test_a_module_moves_in_place_with_all_that_it_owns(device_or_meta):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    model[0].bias.requires_grad_(False)
    model(numbers(2, 3)).sum().backward()
    model.mask, model.tables = numbers(), {"rope": [numbers()]}
    model.blocks, model.gains = [nn.Linear(3, 3)], [nn.Parameter(numbers())]
    model.prior = torch.distributions.Normal(numbers(), 1)
    model.record = dataclasses.make_dataclass("Record", ["x"])(model[1].running_mean)
    model.trainer = trainer = type("Trainer", (), {})()
    trainer.best = numbers()
    parameters, keys = [*model.parameters(), *model.gains], list(model.state_dict())

    with warns_once(r"blocks\[0\]"):
        assert to_device({"teacher": model}, device_or_meta)["teacher"] is model
    tensors = [*parameters, *model.buffers(), model[0].weight.grad, model.mask, model.prior.loc]
    tensors += [model.tables["rope"][0], model.blocks[0].weight]
    assert {tensor.device for tensor in tensors} == {device_or_meta}
    assert list(map(id, [*model.parameters(), *model.gains])) == list(map(id, parameters))
    assert all(p.is_leaf and type(p) is nn.Parameter for p in parameters)
    assert model.record.x is model[1].running_mean
    assert model.trainer is trainer and trainer.best.device == CPU
    assert (list(model.state_dict()), model.training, model[0].bias.requires_grad) == (
        keys,
        False,
        False,
    )


def test_a_parameter_keeps_its_class_attributes_and_hooks(device):
    class Marked(nn.Parameter):
        pass

    layer, fired = nn.Linear(3, 1), []
    layer.weight = weight = Marked(numbers(1, 3))
    weight.no_decay = True
    weight.register_hook(lambda grad: fired.append("grad"))
    weight.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))
    to_device(layer, device)(numbers().to(device)).backward()
    assert layer.weight is weight and type(weight) is Marked and weight.no_decay
    assert fired == ["grad", "accumulated"]


def test_a_lazy_module_materialises_on_the_device(device):
    layer = to_device(nn.LazyLinear(2), device)
    assert device_of(layer) == layer(numbers().to(device)).device == layer.weight.device == device
    assert layer.weight.shape == (2, 3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn_keeps_its_weights(kind, device_or_meta):
    rnn, inputs = kind(3, 2), numbers(4, 1, 3)
    weights, expected = list(rnn.parameters()), rnn(inputs)[0].detach()
    output = to_device(rnn, device_or_meta)(inputs.to(device_or_meta))[0]
    output.sum().backward()
    assert all(
        a is b and a.grad is not None for a, b in zip(weights, rnn.parameters(), strict=True)
    )
    assert output.is_meta or torch.allclose(output.cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("kind", ["Adam", "NAdam", "RMSprop", "ASGD"])
def test_training_goes_on_as_if_nothing_had_moved(kind, order, device):
    runs = []
    for target in (CPU, device):
        torch.manual_seed(0)
        model = tied()
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.05)
        first = [step(model, optimizer) for _ in range(2)]
        to_device((model, optimizer)[::order], target)
        assert device_of((model, optimizer)) == target and model[0].weight is model[1].weight
        assert {state["step"].device for state in optimizer.state.values()} == {CPU}
        runs.append(first + [step(model, optimizer) for _ in range(2)])
    assert runs[1] == pytest.approx(runs[0], abs=1e-5)


def test_gpt2_moved_half_way_through_training(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 16, "n_positions": 8}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    start = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout))
    batches, runs = torch.randint(16, (6, 2, 8)), []
    for target in (CPU, device):
        model, run = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for number, tokens in enumerate(batches):
            if number == 3:
                to_device((model, optimizer), target)
            tokens = to_device(tokens, device_of(model))
            optimizer.zero_grad()
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            run.append(loss.item())
            del loss
        assert model.lm_head.weight is model.transformer.wte.weight and device_of(model) == target
        runs.append(run)
    assert runs[1] == pytest.approx(runs[0], abs=1e-5)


def test_the_step_count_is_never_cast_and_follows_a_fused_optimizer(device_or_meta):
    model = tied()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    step(model, optimizer)
    to_device((model, optimizer), device_or_meta, dtype=torch.bfloat16)
    state = optimizer.state[model[0].weight]
    assert (state["step"].device, state["step"].dtype) == (device_or_meta, torch.float32)
    assert state["exp_avg"].dtype == model[0].weight.grad.dtype == torch.bfloat16


def test_an_optimizer_alone_moves_only_its_state(device):
    model = to_device(tied(), device)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    to_device(optimizer, "cpu")
    assert (device_of(list(optimizer.state.values())), device_of(model)) == (CPU, device)


def test_bare_parameters_passed_with_their_optimizer_stay_linked(device):
    weight = nn.Parameter(numbers())
    moved, _ = to_device((weight, torch.optim.SGD([weight], lr=1)), device)
    assert moved is weight and weight.device == device


def test_dtype_leaves_a_modules_complex_and_integer_tensors(device_or_meta):
    model = nn.BatchNorm1d(2)
    model.register_buffer("phases", numbers().to(torch.complex64))
    to_device(model, device_or_meta, dtype=torch.bfloat16)
    dtypes = model.weight.dtype, model.phases.dtype, model.num_batches_tracked.dtype
    assert dtypes == (torch.bfloat16, torch.complex64, torch.int64)


@pytest.mark.parametrize("on_meta", [True, False])
@pytest.mark.parametrize("obstacle", ["weak reference", "live graph"])
def test_a_parameter_that_cannot_be_swapped_is_replaced_everywhere(obstacle, on_meta):
    target = torch.device("meta") if on_meta else start_simulator(keep_parameters=False)[1]
    model = tied()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    old = model[0].weight
    model.listed = [old]
    held = weakref.ref(old) if obstacle == "weak reference" else model(torch.arange(5))
    with pytest.warns(PlacementWarning, match=r"batch\[0\].0.weight.*stale") as caught:
        _, _, named = to_device((model, optimizer, {"w": old}), target)
    new = model[0].weight
    assert held is not None and len(caught) == 1 and new is not old and new.device == target
    assert new is model[1].weight is model.listed[0] is named["w"]
    assert optimizer.param_groups[0]["params"][0] is new
    assert optimizer.state[new]["exp_avg"].device == target


class WithOwnMethods(nn.Sequential):
    def __init__(self):
        super().__init__(*tied())
        self.calls, self.table = [], nn.Embedding(2, 2)
        self.helper = type("Helper", (), {"stride": numbers()})()

    def to(self, *args, **kwargs):
        self.calls.append("to")
        return super().to(*args, **kwargs)

    def _apply(self, convert, recurse=True):
        self.calls.append("_apply")
        self.helper.stride = convert(self.helper.stride)
        return super()._apply(convert, recurse)


def test_a_modules_own_methods_run_once(device_or_meta):
    model = WithOwnMethods()
    weight = model[0].weight
    to_device(model, device_or_meta, dtype=torch.bfloat16, skip_keys="table")
    assert model.calls == ["to", "_apply"] and model.helper.stride.device == device_or_meta
    assert model[0].weight is model[1].weight is weight
    assert (weight.device, weight.dtype) == (device_or_meta, torch.bfloat16)
    assert (model.table.weight.device, model.table.weight.dtype) == (CPU, torch.float32)


def test_a_modules_own_to_may_keep_a_part_on_the_cpu(device_or_meta):
    class Offloading(nn.Sequential):
        def to(self, device):
            to_device(self, device, skip_keys="0")
            return self

    model = to_device(Offloading(nn.Linear(2, 2), nn.Linear(2, 2)), device_or_meta)
    assert [device_of(layer) for layer in model] == [CPU, device_or_meta]


def test_an_inner_modules_to_runs_after_its_tensors_have_moved(device_or_meta):
    class Noting(nn.Linear):
        def to(self, device):
            self.noted = device, self.weight.device

    model = to_device(nn.Sequential(Noting(2, 2)), device_or_meta)
    assert model[0].noted == (device_or_meta, device_or_meta)


@pytest.mark.parametrize("make", [tied, WithOwnMethods])
def test_a_tied_weight_is_copied_once(make, sim):
    model = make()
    expected = len(where(model)) + isinstance(model, WithOwnMethods)
    assert transfers_during(lambda: to_device(model, 1))[1].up == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_compiled_modules(device):
    for wrap in (torch.jit.script, lambda layer: torch.compile(layer, backend="eager")):
        assert device_of(to_device(wrap(nn.Linear(2, 2)), device)) == device


def test_a_module_on_meta_is_refused_before_anything_is_touched(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    with pytest.raises(PlacementError, match=r"model\.1\.weight is on the meta device.*to_empty"):
        to_device(model, device)
    assert model[0].weight.device == CPU


def test_a_buffer_on_meta_is_refused_until_it_has_memory(sim):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, affine=False, device="meta"))
    model[0].gain = numbers()
    with pytest.raises(PlacementError, match="meta"):
        to_device(model, sim[1])
    assert device_of(model[0]) == CPU
    assert device_of(to_device(model.to_empty(device=sim[1]), sim[1])) == sim[1]


def test_a_skipped_weight_on_meta_is_not_refused(device):
    model = nn.ModuleDict({"head": nn.Linear(1, 1), "later": nn.Linear(1, 1, device="meta")})
    assert to_device(model, device, skip_keys="later").head.weight.device == device


def test_trained_tensors_that_are_no_parameters_stay_linked(device_or_meta):
    model = nn.Module()
    model.log_alpha = torch.zeros(1, requires_grad=True)
    model.register_buffer("gain", torch.ones(1, requires_grad=True))
    trained = [model.log_alpha, model.gain]
    (model.log_alpha + model.gain).backward()
    to_device((model, torch.optim.SGD(trained, lr=1)), device_or_meta)
    assert model.log_alpha is trained[0] and model.gain is trained[1]
    assert {(t.device, t.grad.device, t.is_leaf) for t in trained} == {
        (device_or_meta,) * 2 + (True,)
    }


def test_optimizer_state_stays_with_a_skipped_parameter(device):
    model = nn.ModuleDict({"table": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    optimizer = torch.optim.Adagrad(model.parameters())
    to_device((model, optimizer), device, skip_keys="table")
    assert [optimizer.state[p]["sum"].device for p in model.parameters()] == [
        CPU,
        CPU,
        device,
        device,
    ]


def test_a_module_moved_by_a_users_to_keeps_its_parameters(device_or_meta):
    class Trainer:
        def to(self, device):
            model.to(device)

    model = tied()
    weight = model[0].weight
    to_device((model, Trainer()), device_or_meta)
    assert model[0].weight is model[1].weight is weight and weight.device == device_or_meta


@pytest.mark.parametrize("returns_a_copy", [False, True])
def test_an_unusual_own_to_still_ends_moved_and_cast(returns_a_copy, device_or_meta):
    class Unusual(nn.Linear):
        def to(self, device):
            module = copy.deepcopy(self) if returns_a_copy else self
            return module._apply(lambda tensor: tensor.to(device=device))

    layer = to_device(Unusual(2, 2), device_or_meta, dtype=torch.bfloat16)
    assert (layer.weight.device, layer.weight.dtype) == (device_or_meta, torch.bfloat16)


def test_an_own_to_never_casts_complex_tensors_even_when_nothing_has_to_move(device):
    model = WithOwnMethods()
    model.register_buffer("phases", torch.tensor([1 + 2j]))
    to_device(to_device(model, device), device, dtype=torch.float32)
    assert model.phases.tolist() == [1 + 2j]


def test_a_list_that_is_passed_and_owned_keeps_its_parameters(device_or_meta):
    model, gain = nn.Module(), nn.Parameter(numbers())
    model.gains = [gain]
    assert to_device((model.gains, model), device_or_meta)[0][0] is model.gains[0] is gain
    assert gain.device == device_or_meta


def test_skipping_goes_by_name_and_reaches_unusual_optimizer_state(device_or_meta):
    model, shared = nn.Linear(2, 2), numbers()
    model.register_buffer("there", shared)
    model.register_buffer("host", shared)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.state.update({model.weight: numbers(), model.bias: {"history": [numbers()]}})
    to_device((model, optimizer), device_or_meta, skip_keys=["host", "bias"])
    assert device_of([model.there, optimizer.state[model.weight]]) == device_or_meta
    assert device_of([model.host, optimizer.state[model.bias]]) == CPU


def test_a_leftover_meta_attribute_does_not_stop_a_loaded_model(device):
    with torch.device("meta"):
        model = nn.utils.spectral_norm(nn.Linear(3, 2))
        model.template, model.gains = [nn.Linear(2, 2)], [nn.Parameter(torch.ones(1))]
    model.load_state_dict(nn.utils.spectral_norm(nn.Linear(3, 2)).state_dict(), assign=True)
    assert device_of(to_device(model, device)) == device
    assert model(numbers().to(device)).device == device
    assert model.template[0].weight.is_meta


def test_a_meta_weight_is_refused_only_if_it_must_leave(device):
    class Pinned(nn.Linear):
        def _apply(self, fn, recurse=True):
            return self

    model = nn.Sequential(nn.Linear(2, 2), Pinned(2, 2, device="meta"))
    assert to_device(model, device)[0].weight.device == device
    model = WithOwnMethods().append(nn.Linear(2, 2, device="meta"))
    with pytest.raises(PlacementError, match="on the meta device"):
        to_device(model, device)
    assert model[0].weight.device == CPU


@pytest.mark.parametrize("kind", ["ModelHook", "AlignDevicesHook"])
def test_a_hook_of_accelerates_alone_is_no_reason_to_refuse(kind, device_or_meta):
    hooks = pytest.importorskip("accelerate.hooks")
    layer = hooks.add_hook_to_module(nn.Linear(1, 1), getattr(hooks, kind)())
    assert to_device(layer, device_or_meta).weight.device == device_or_meta


def test_a_model_with_an_outdated_device_map_moves(device_or_meta):
    model = nn.Linear(2, 2)
    model.hf_device_map = {"weight": 0, "bias": 1}
    assert device_of(to_device(model, device_or_meta)) == device_or_meta


class DefaultBoxGenerator(nn.Module):
    __module__ = "torchvision.models.detection.anchor_utils"

    def __init__(self):
        super().__init__()
        self._wh_pairs = [numbers()]


def test_an_attribute_that_a_library_keeps_on_the_cpu_stays_there(device_or_meta):
    class Extended(DefaultBoxGenerator):
        pass

    model = nn.Sequential(Extended())
    model[0].added, model._wh_pairs = numbers(), numbers()
    to_device(model, device_or_meta, dtype=torch.bfloat16)
    assert [(row.path, row.dtype) for row in where(model) if row.device == CPU] == [
        ("model.0._wh_pairs[0]", torch.float32)
    ]
    assert device_of(model) == device_or_meta


def test_a_users_class_of_the_same_name_is_not_taken_for_the_librarys(device_or_meta):
    model = type("DefaultBoxGenerator", (nn.Module,), {})()
    model._wh_pairs = numbers()
    assert to_device(model, device_or_meta)._wh_pairs.device == device_or_meta


def test_a_gradient_that_is_also_held_as_data_stays_the_gradient(device_or_meta):
    layer = nn.Linear(3, 1)
    layer(numbers()).backward()
    layer.held = [layer.weight.grad]
    (held,) = to_device(layer, device_or_meta).held
    assert held is layer.weight.grad
    assert held.device == device_or_meta


def test_a_parameter_in_a_dict_shaped_like_an_optimizer_keeps_its_identity(device):
    weight = nn.Parameter(numbers())
    moved = to_device({"w": weight, "state": {}, "param_groups": [{"params": [weight]}]}, device)
    assert moved["w"] is weight
    assert weight.device == device
