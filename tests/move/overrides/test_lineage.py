"""An own method may tie, untie or replace weights. The right result is what CUDA's `.to` gives."""

import contextlib
import weakref

import pytest
import torch
from torch import nn

from placement import device_of, to_device
from tests.support import CPU, Box, numbers, warns_once


class Language(nn.Module):
    """The embedding holds ones. So does the head if it is tied, and otherwise threes."""

    def __init__(self, *, tied):
        super().__init__()
        self.embed, self.head = nn.Embedding(2, 1), nn.Linear(1, 2, bias=False)
        nn.init.constant_(self.embed.weight, 1)
        nn.init.constant_(self.head.weight, 3)
        if tied:
            self.head.weight = self.embed.weight


def in_its_to(change, *, tied):
    class Changing(Language):
        def to(self, device):
            super().to(device)
            change(self)
            return self

    model = Changing(tied=tied)
    return model, model


def in_its_apply(change, *, tied):
    class Changing(Language):
        def _apply(self, fn, recurse=True):
            super()._apply(fn, recurse)
            change(self)
            return self

    model = Changing(tied=tied)
    return model, model


def in_a_childs_to(change, *, tied):
    model, _ = in_its_to(change, tied=tied)
    return model, nn.Sequential(model)


def in_a_pipelines_to(change, *, tied):
    class Pipeline(Box):
        def to(self, device):
            change(self.model.to(device))

    model = Language(tied=tied)
    return model, Pipeline(model=model)


def in_a_neighbours_to(change, *, tied):
    class Neighbour:
        def to(self, device):
            change(model.to(device))

    model = Language(tied=tied)
    return model, (model, Neighbour())


each_way = pytest.mark.parametrize(
    "way", [in_its_to, in_its_apply, in_a_childs_to, in_a_pipelines_to, in_a_neighbours_to]
)


def values(tensor):
    return tensor.flatten().tolist()


@each_way
def test_weights_that_are_tied_stay_tied(way, device):
    model, passed = way(lambda m: setattr(m.head, "weight", m.embed.weight), tied=False)
    embedding = model.embed.weight
    to_device(passed, device)
    assert model.head.weight is model.embed.weight is embedding
    assert values(embedding) == [1, 1]


@each_way
@pytest.mark.parametrize(
    ("derive", "value"),
    [(lambda w: w * 2, 2), (lambda w: w.detach().clone(), 1), (lambda w: w.data, 1)],
    ids=["computed", "cloned", "the same data"],
)
def test_weights_that_are_untied_stay_untied(derive, value, way, device):
    def untie(model):
        model.head.weight = nn.Parameter(derive(model.embed.weight))

    model, passed = way(untie, tied=True)
    embedding = model.embed.weight
    to_device(passed, device)
    assert model.embed.weight is embedding is not model.head.weight
    assert values(embedding) == [1, 1]
    assert values(model.head.weight) == [value] * 2


@each_way
def test_weights_that_change_places_keep_their_values(way, device):
    def exchange(model):
        model.head.weight, model.embed.weight = model.embed.weight, model.head.weight

    model, passed = way(exchange, tied=False)
    head = model.head.weight
    to_device(passed, device)
    assert model.embed.weight is head
    assert values(head) == [3, 3]


@each_way
def test_a_fresh_parameter_does_not_overwrite_the_one_whose_name_it_takes(way, device):
    def renew(model):
        model.head.weight = nn.Parameter(torch.zeros_like(model.head.weight))

    model, passed = way(renew, tied=False)
    old = model.head.weight
    to_device(passed, device)
    assert values(old) == [3, 3]
    assert values(model.head.weight) == [0, 0]


def test_a_copy_taken_before_the_move_shares_no_memory(device):
    class Untying(Language):
        def to(self, device):
            self.head.weight = nn.Parameter(self.embed.weight.to(device))
            return super().to(device)

    model = to_device(Untying(tied=True), device)
    model.head.weight.data.zero_()
    assert values(model.embed.weight) == [1, 1]


class Rewrapping(Language):
    convert = staticmethod(lambda weight, device: weight.to(device))

    def to(self, device):
        for layer in self.children():
            layer.weight = nn.Parameter(self.convert(layer.weight, device))
        self.listed = [self.head.weight]
        return self


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda weight, device: weight.to(device),
        lambda weight, device: weight.data.to(device),
        lambda weight, device: weight.detach().half().to(device).float(),
    ],
)
def test_a_parameter_converted_from_an_old_one_stands_for_it(convert, tied, device_or_meta):
    model = Rewrapping(tied=tied)
    model.convert, embedding, head = convert, model.embed.weight, model.head.weight
    to_device(model, device_or_meta)
    assert model.embed.weight is embedding
    assert model.head.weight is model.listed[0] is head
    assert device_of(model) == device_or_meta


def test_a_converted_parameter_that_is_then_changed_is_not_tied_again(device):
    class Doubling(Rewrapping):
        def to(self, device):
            super().to(device).head.weight.data.mul_(2)

    model = to_device(Doubling(tied=True), device)
    assert values(model.embed.weight) == [1, 1]
    assert values(model.head.weight) == [2, 2]


def test_a_converted_parameter_that_is_frozen_is_a_new_one(device_or_meta):
    class Freezing(nn.Linear):
        def to(self, device):
            self.weight = nn.Parameter(self.weight.to(device), requires_grad=False)

    layer = Freezing(1, 1)
    old = layer.weight
    assert not to_device(layer, device_or_meta).weight.requires_grad
    assert old.device == CPU


@each_way
def test_an_optimizer_made_by_the_method_holds_the_models_parameters(way, device_or_meta):
    made = []
    model, passed = way(lambda m: made.append(torch.optim.SGD(m.parameters(), lr=1)), tied=True)
    to_device(passed, device_or_meta)
    assert made[-1].param_groups[0]["params"][0] is model.head.weight


@each_way
@pytest.mark.parametrize("has_grad", [False, True])
def test_a_parameter_that_torch_must_replace_stays_tied_and_linked(has_grad, way):
    model, passed = way(lambda _: None, tied=True)
    model.embed.weight.grad = numbers(2, 1) if has_grad else None
    optimizer = torch.optim.Adagrad(model.parameters())
    held = weakref.ref(model.embed.weight)
    with warns_once("stale"):
        to_device((passed, optimizer), "meta")
    assert model.head.weight is model.embed.weight is not held()
    assert optimizer.param_groups[0]["params"][0] is model.head.weight
    assert model.head.weight in optimizer.state


@each_way
def test_a_gradient_comes_along(way, device):
    model, passed = way(lambda _: None, tied=True)
    model.embed.weight.grad = numbers(2, 1)
    grad = to_device(passed, device) and model.head.weight.grad
    assert (grad.device, values(grad)) == (device, [1, 2])


@contextlib.contextmanager
def future(flag):
    getattr(torch.__future__, flag)(True)
    try:
        yield
    finally:
        getattr(torch.__future__, flag)(False)


@pytest.mark.parametrize("way", [in_its_to, lambda _, tied: [Language(tied=tied)] * 2])
@pytest.mark.parametrize("verb", ["overwrite", "swap"])
def test_torchs_other_ways_to_convert_keep_parameters_too(verb, way, device):
    model, passed = way(lambda _: None, tied=True)
    weight = model.embed.weight
    weight.grad = numbers(2, 1)
    with future(f"set_{verb}_module_params_on_conversion"):
        to_device(passed, device)
    assert model.head.weight is model.embed.weight is weight
    assert (weight.grad.device, values(weight.grad)) == (device, [1, 2])


def test_a_to_may_give_a_module_with_gradients_on_meta_its_memory(device):
    class Materialising(nn.Linear):
        def to(self, device):
            return self.to_empty(device=device)

    layer = Materialising(1, 1, device="meta")
    layer.weight.grad = torch.empty(1, 1, device="meta")
    assert device_of(to_device(layer, device)) == device


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("fails", [False, True])
def test_a_wrapper_subclass_stays_the_same_parameter(fails, sim):
    from torch.testing._internal.two_tensor import TwoTensor

    class Wrapped(nn.Module):
        def to(self, device):
            super().to(device)
            if fails:
                raise ZeroDivisionError

    model = Wrapped()
    model.weight = weight = nn.Parameter(TwoTensor(numbers(), numbers()))
    with contextlib.suppress(ZeroDivisionError):
        to_device(model, 1)
    assert model.weight is weight
    assert weight.device == weight.b.device == (CPU if fails else sim[1])


def test_a_replaced_parameter_keeps_its_class_and_attributes():
    class Marked(nn.Parameter):
        pass

    layer = nn.Module()
    layer.weight, layer.gain = Marked(numbers()), numbers().requires_grad_()
    layer.weight.no_decay = True
    held = weakref.ref(layer.weight), weakref.ref(layer.gain)
    with warns_once("stale"):
        to_device(layer, "meta")
    assert (type(layer.weight), layer.weight.no_decay) == (Marked, True)
    assert (type(layer.gain), layer.gain.is_meta) == (torch.Tensor, True)
    assert layer.weight is not held[0]()


def test_a_trained_buffer_that_torch_must_replace_is_replaced_in_its_module():
    layer = nn.Module()
    layer.register_buffer("gain", numbers().requires_grad_())
    layer.listed, held = [layer.gain], weakref.ref(layer.gain)
    with warns_once("stale"):
        to_device(layer, "meta")
    assert layer.gain is layer.listed[0] is not held()


COPIES = {
    "clone": lambda weight, device: weight.detach().clone().to(device),
    "copy=True": lambda weight, device: weight.to(device, copy=True),
    "as_tensor": lambda weight, device: torch.as_tensor(weight, device=device).clone(),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_parameter_copied_from_an_old_one_stands_for_it(copy, device):
    model = Rewrapping(tied=False)
    model.convert, head = COPIES[copy], model.head.weight
    assert to_device(model, device).head.weight is head
    assert (head.device, values(head)) == (device, [3, 3])


@pytest.mark.parametrize("copy", COPIES)
def test_copies_of_a_tied_weight_are_not_tied_again(copy, device):
    model = Rewrapping(tied=True)
    model.convert = COPIES[copy]
    assert to_device(model, device).head.weight is not model.embed.weight


def test_an_optimizer_whose_parameter_was_computed_anew_earns_a_warning(device_or_meta):
    model = Rewrapping(tied=False)
    model.convert = lambda weight, device: weight.to(device) * 2
    with warns_once(r"batch\[0\]\.embed\.weight, so the optimizer is stale"):
        to_device((model, torch.optim.SGD(model.parameters(), lr=1)), device_or_meta)


def test_a_childs_to_that_wraps_its_weights_anew_keeps_their_gradients(device):
    model = Rewrapping(tied=False)
    model.head.weight.grad = numbers(2, 1)
    to_device(nn.Sequential(model), device)
    assert values(model.head.weight.grad) == [1, 2]


REWRAPS = {
    "by column": lambda weight: weight.data.t().contiguous().t(),
    "cloned": lambda weight: weight.data.clone(),
    "filled": lambda weight: torch.empty_like(weight).copy_(weight.data),
}


def rewrapping(kind, rewrap):
    class Rewrapping(kind):
        def to(self, device):
            self.weight = nn.Parameter(rewrap(self.weight).to(device))

    return Rewrapping(4, 4)


@pytest.mark.parametrize("rewrap", REWRAPS)
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("first", ["plain", "calling to", "rewrapping"])
def test_a_child_that_wraps_a_tied_weight_anew_leaves_it_tied(first, is_frozen, rewrap, device):
    class Calling(nn.Embedding):
        def to(self, device):
            return super().to(device)

    embedding = {"plain": nn.Embedding, "calling to": Calling}.get(first)
    embedding = embedding(4, 4) if embedding else rewrapping(nn.Embedding, REWRAPS[rewrap])
    model = nn.Sequential(embedding, rewrapping(nn.Linear, REWRAPS[rewrap]))
    weight = model[1].weight = embedding.weight.requires_grad_(not is_frozen)
    before = values(weight)
    to_device(model, device)
    assert model[0].weight is model[1].weight is weight
    assert (values(weight), weight.device, weight.requires_grad) == (before, device, not is_frozen)


def test_a_child_that_would_untie_a_weight_of_its_neighbours_is_undone(device):
    model = nn.Sequential(nn.Embedding(4, 4), rewrapping(nn.Linear, lambda weight: weight * 2))
    model[1].weight = model[0].weight
    with warns_once(r"model\.1\.to.*would untie model\.0\.weight"):
        to_device(model, device)
    assert model[1].weight is model[0].weight
    assert device_of(model) == device
