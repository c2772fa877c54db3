import copy
import dataclasses
import inspect
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn

from placement import (
    DeviceUnavailableError,
    PlacementError,
    device_of,
    place,
    set_device,
    to_device,
)
from tests.support import (
    CPU,
    ROOT,
    Box,
    numbers,
    run,
    transfers_during,
    warns_once,
)

META = torch.device("meta")


@place
class Net(nn.Module):
    """A small net."""

    def __init__(self, width: int = 2, device=None):
        super(Net, self).__init__()  # noqa: UP008
        self.layer = nn.Linear(width, width, device=device)
        self.table = torch.ones(width, device=device)
        self.built_on = str(self.layer.weight.device)

    def forward(self, x):
        return self.layer(x)


class DecoratedInit(nn.Module):
    @place
    def __init__(self, width: int = 2, device=None):
        super().__init__()
        self.layer = nn.Linear(width, width, device=device)


@place
def factory(width: int = 2, device=None):
    return nn.Linear(width, width, device=device)


CONSTRUCTORS = [Net, DecoratedInit, factory]


@pytest.mark.parametrize("constructor", CONSTRUCTORS)
def test_one_seed_gives_one_model_wherever_the_default_device_is_now(constructor, device):
    torch.manual_seed(1)
    set_device("cpu")
    on_cpu = constructor()
    set_device(device)
    torch.manual_seed(1)
    model = constructor()
    assert (device_of(on_cpu), device_of(model)) == (CPU, device)
    assert next(model.parameters()).cpu().equal(next(on_cpu.parameters()))
    assert list(inspect.signature(constructor).parameters) == ["width", "device"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_class_stays_itself(device):
    set_device(device)
    model = Net(3)
    assert (type(Net), Net.__bases__, Net.__doc__) == (type, (nn.Module,), "A small net.")
    assert type(model) is Net and model.built_on == "cpu"
    assert str(inspect.signature(model.__init__)) == str(inspect.signature(Net))
    assert device_of(copy.deepcopy(model)) == device
    to_device(model, "cpu")
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.jit.script(model)):
        assert clone(numbers()).equal(model(numbers()))
    with pytest.raises(TypeError, match="nonsense"):
        Net(nonsense=1)


@pytest.mark.slow
def test_type_checkers_see_through_it(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "from placement import place, to_device\n"
        "@place(0)\nclass A:\n    def __init__(self, n: int) -> None: ...\n"
        "@place\ndef f(n: int) -> A:\n    return A(n)\n"
        "reveal_type(to_device(f(1)))\nA('x')\nf('x')\n"
    )
    output = run("-m", "mypy", "--follow-imports=silent", tmp_path / "use.py", status=1, cwd=ROOT)
    assert '"use.A"' in output and output.count("[arg-type]") == output.count("error:") == 2


@pytest.mark.parametrize("base", [Net, DecoratedInit])
def test_a_subclasses_own_layers_are_included(base, device):
    class Mixin:
        def __init__(self):
            super().__init__()
            self.mixed_in = numbers()

    class Deeper(base):
        def __init__(self):
            super().__init__()
            self.seen = self.layer.weight.device
            self.head = nn.Linear(2, 2)

    class Mixed(Mixin, Deeper):
        pass

    @dataclasses.dataclass(eq=False)
    class Generated(base):
        size: int = 2

        def __post_init__(self):
            super().__init__()
            self.head = nn.Linear(self.size, 2)

    set_device(device)
    assert device_of([Deeper(), Mixed(), Generated()]) == device and Deeper().seen == CPU


def test_a_subclasses_own_place_overrides(sim):
    @place(1)
    class Second(Net):
        pass

    class Third(Second):
        @place("cpu")
        def __init__(self):
            super().__init__()

    assert [device_of(kind()) for kind in (Net, Second, Third)] == [*sim, CPU]


def test_parts_follow_the_whole_unless_they_have_an_id(sim):
    @place(0)
    class Pinned(nn.Linear):
        pass

    @place(0)
    def pinned_table():
        return numbers()

    @place(dtype=torch.float16)
    class Half(nn.Linear):
        pass

    @place(1, skip_keys=["statistics", "frozen"])
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.part, self.half_part, self.frozen = Net(), Half(2, 2), Net()
            self.pinned, self.table = Pinned(2, 2), pinned_table()
            self.pinned.parent = [self]
            self.helper = type("Helper", (), {})()
            self.helper.part, self.statistics = factory(), numbers()
            self.seen = {device_of(self.part), self.pinned.weight.device}

    whole, counts = transfers_during(Whole)
    assert device_of([whole.part, whole.half_part, whole.helper.part]) == sim[1]
    assert (whole.pinned.weight.device, whole.table.device) == (sim[0], sim[0])
    assert device_of([whole.statistics, whole.frozen]) == CPU and whole.seen == {CPU}
    assert whole.half_part.weight.dtype == torch.float16
    assert (counts.up, counts.across, counts.down) == (10, 0, 0)


def test_direct_builds_on_the_device_and_fetches_the_rest(device):
    @place(device, direct=True)
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Net()
            self.ignored_it = [torch.from_numpy(np.ones(2)), torch.Tensor(2, 2)]

    model, counts = transfers_during(Large)
    assert (device_of(model), model.part.built_on) == (device, str(device))
    assert counts is None or counts.up == 2
    assert torch.empty(0).device == CPU


def test_it_builds_on_the_cpu_under_another_default_device(sim):
    with sim[1]:
        model = Net()
    assert (model.built_on, device_of(model)) == ("cpu", sim[0])


@pytest.mark.parametrize("constructor", CONSTRUCTORS)
def test_it_stands_aside(constructor, device):
    set_device(device)
    with META:
        assert device_of(constructor()) == META
    assert device_of(constructor(device="cpu")) == device_of(constructor(2, "cpu")) == CPU
    assert device_of(constructor(device=None)) == device
    if isinstance(constructor, type):
        assert nn.utils.skip_init(constructor).layer.weight.device == CPU


def test_it_stands_aside_for_accelerates_empty_weights(sim):
    with pytest.importorskip("accelerate").init_empty_weights():
        assert Net().layer.weight.is_meta


def test_from_pretrained_ends_on_the_device(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    saved = transformers.GPT2LMHeadModel(config)
    saved.save_pretrained(tmp_path)

    @place(device)
    class Placed(transformers.GPT2LMHeadModel):
        pass

    class Derived(Placed):
        pass

    model = Derived.from_pretrained(tmp_path)
    assert type(model) is Derived and device_of(model) == device
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.cpu().equal(saved.lm_head.weight)
    assert device_of(Placed.from_pretrained(tmp_path, device_map="cpu")) == CPU


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("place_first", [False, True])
def test_under_or_over_dataclass(place_first, slots, device_or_meta):
    class Agent:
        policy: nn.Module
        table: torch.Tensor

    decorators = [dataclasses.dataclass(frozen=True, slots=slots), place(device_or_meta)]
    for decorate in reversed(decorators) if place_first else decorators:
        Agent = decorate(Agent)
    agent = Agent(nn.Linear(2, 2), table=numbers())
    assert agent.policy.weight.device == agent.table.device == device_or_meta
    assert list(inspect.signature(Agent).parameters) == ["policy", "table"]


def test_a_plain_object_owns_its_model_and_optimizer(device_or_meta):
    @place(device_or_meta)
    class Trainer:
        def __init__(self):
            self.model, self.temperature = nn.Linear(2, 2), torch.ones(1, requires_grad=True)
            self.optimizer = torch.optim.SGD([*self.model.parameters(), self.temperature], lr=1)

    trainer = Trainer()
    assert device_of(list(vars(trainer).values())) == device_or_meta
    assert trainer.optimizer.param_groups[0]["params"][-1] is trainer.temperature


def test_an_exception_leaves_no_state_and_other_threads_are_unaffected(sim):
    seen = []

    @place(1, direct=True)
    def failing():
        Net()
        thread = threading.Thread(target=lambda: seen.extend([device_of(Net()), numbers().device]))
        thread.start()
        thread.join()
        raise ValueError

    with pytest.raises(ValueError):
        failing()
    assert seen == [device_of(Net()), numbers().device] == [sim[0], CPU]


def test_a_missing_device_fails_at_construction_before_any_work():
    @place("musa")
    def build():
        raise AssertionError

    with pytest.raises(DeviceUnavailableError):
        build()


def test_misuse():
    def generator():
        yield

    for misuse in (lambda: place(nn.ReLU()), lambda: place(0)(nn.ReLU()), lambda: place({})):
        with pytest.raises(TypeError, match="to_device"):
            misuse()
    with pytest.raises(TypeError, match="iterated"):
        place(generator)
    with pytest.raises(TypeError, match="function that returns one"):
        place(type("Pair", (tuple,), {}))
    with pytest.raises(ValueError, match="0,1"):
        place("0,1")


def test_a_part_keeps_its_id_when_handed_in_or_copied(sim):
    @place(1)
    class Part(nn.Linear):
        pass

    @place(0)
    class Whole(nn.Sequential):
        def __init__(self, given):
            super().__init__(nn.Linear(2, 2), given, copy.deepcopy(Part(2, 2)))

    assert [device_of(layer) for layer in Whole(Part(2, 2))] == [sim[0], sim[1], sim[1]]


def test_a_factory_leaves_the_data_that_it_was_given(device):
    set_device(device)
    given = dataclasses.make_dataclass("Record", ["x"])(numbers())
    assert place(lambda record: record)(given).x.device == device and given.x.device == CPU


def test_a_subclass_with_its_own_new_is_placed(device):
    set_device(device)

    class Odd(Net):
        def __new__(cls):
            return object.__new__(cls)

        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2)

    assert device_of(Odd()) == device


def test_a_copied_part_keeps_its_dtype_and_skipped_keys(device):
    @place(dtype=torch.bfloat16, skip_keys="table")
    class Part(Net):
        pass

    (part,) = place(device)(lambda: nn.Sequential(copy.deepcopy(Part())))()
    assert (part.layer.weight.device, part.layer.weight.dtype) == (device, torch.bfloat16)
    assert part.table.device == CPU


def test_a_factory_owns_the_leaves_that_it_made_but_not_those_it_was_given(device):
    set_device(device)
    given = numbers().requires_grad_()
    passed_on, made = place(lambda x: (x, numbers().requires_grad_()))(given)
    assert (given.device, passed_on.device, made.device, made.is_leaf) == (
        CPU,
        device,
        device,
        True,
    )


@pytest.mark.parametrize("fails", [False, True])
def test_a_whole_and_its_parts_move_as_one(fails, device):
    @place(device)
    class Part(nn.Sequential):
        pass

    @place(device)
    def build(layer):
        whole = nn.Sequential(Part(layer))
        whole.table = whole[0].table = numbers()
        whole.register_buffer("empty", torch.empty(1, device="meta" if fails else "cpu"))
        return whole

    layer = nn.Linear(2, 2)
    if fails:
        with pytest.raises(PlacementError, match="meta"):
            build(layer)
    else:
        whole = build(layer)
        assert whole.table is whole[0].table
    assert device_of(layer) == (CPU if fails else device)


def test_a_subclasses_own_from_pretrained_is_wrapped(device):
    set_device(device)

    class Loadable(Net):
        @classmethod
        def from_pretrained(cls):
            return cls(device="cpu")

    assert device_of(Loadable.from_pretrained()) == device


def test_lightning_still_finds_a_subclasses_hyperparameters(sim):
    @place
    class Base(pytest.importorskip("lightning").LightningModule):
        def __init__(self, size):
            super().__init__()
            self.save_hyperparameters()

    class Derived(Base):
        def __init__(self, width):
            super().__init__(size=width)

    assert dict(Derived(5).hparams) == {"size": 5, "width": 5}


def test_tensors_shared_with_a_part_stay_shared_when_they_are_packed(sim):
    @place(1)
    class Part(nn.Module):
        pass

    @place(1)
    def build():
        whole = nn.Sequential(Part())
        whole[0].tables = [numbers() for _ in range(100)]
        whole.tables = list(whole[0].tables)
        return whole

    whole, counts = transfers_during(build)
    assert whole.tables[0] is whole[0].tables[0] and counts.up == 1


def test_a_class_with_no_init_still_refuses_arguments():
    @place
    class Bare:
        pass

    assert type(Bare()) is Bare
    for build in (lambda: Bare(1), lambda: Bare(size=1)):
        with pytest.raises(TypeError, match=r"Bare\(\) takes no arguments"):
            build()


def test_a_class_whose_new_takes_the_arguments_needs_no_init(device_or_meta):
    @place(device_or_meta)
    class Sized:
        def __new__(cls, size):
            instance = super().__new__(cls)
            instance.table = numbers(size)
            return instance

    assert Sized(2).table.device == device_or_meta


def test_place_takes_a_function_and_a_device(sim):
    assert place(numbers, device=1)().device == sim[1]


def test_placing_torchs_own_class_warns():
    theirs = type("Linear", (nn.Module,), {"__module__": nn.Linear.__module__})
    with warns_once("every Linear that is built from now on"):
        place(theirs)


def test_a_hook_still_fills_a_container_of_the_placed_object(device):
    @place(device)
    class Extractor:
        def __init__(self):
            self.body, self.taps = nn.Identity(), {"body": numbers()}
            taps = self.taps
            self.body.register_forward_hook(lambda _, __, output: taps.update(body=output))

    extractor = Extractor()
    assert extractor.taps["body"].device == device
    extractor.body(torch.zeros(1, device=device))
    assert extractor.taps["body"].tolist() == [0]


def test_a_later_part_is_left_to_the_to_of_the_part_around_it(sim):
    @place(1)
    class Counting(nn.Sequential):
        def to(self, device):
            calls.append(self)
            return super().to(device)

    @place(0)
    def build():
        outer = Counting()
        return nn.Sequential(outer.append(Counting(nn.Linear(1, 1))))

    calls = []
    (outer,) = build()
    assert calls == [outer]
    assert device_of(outer) == sim[1]


class Choosy(Box):
    was_called = False

    def to(self, device):
        self.x, self.was_called = self.x.to(device), True
        return self


def test_a_placed_class_moves_all_that_it_holds_without_its_to(device_or_meta):
    @place(device_or_meta)
    class Placed(Choosy):
        pass

    with warns_once(None):
        built = Placed(x=numbers(), y=numbers())
    assert {built.x.device, built.y.device} == {device_or_meta}
    assert not built.was_called


def test_a_placed_function_calls_the_to_of_its_result(device_or_meta):
    built = place(device_or_meta)(lambda: Choosy(x=numbers(), y=numbers()))()
    assert built.x.device == device_or_meta
    assert built.y.device == CPU


def test_place_keeps_a_dtype(device_or_meta):
    placed = place(device_or_meta, dtype=torch.bfloat16, keep_dtype="bias")
    layer = placed(lambda: nn.Linear(1, 1))()
    assert layer.weight.dtype == torch.bfloat16
    assert (layer.bias.device, layer.bias.dtype) == (device_or_meta, torch.float32)


@pytest.mark.parametrize("given", ["cpu", "meta", "there"])
def test_dtype_casts_though_the_constructor_is_given_a_device(given, device):
    @place(dtype=torch.half)
    class Part(nn.Linear):
        pass

    @place(dtype=torch.bfloat16, keep_dtype="kept")
    def make(device):
        plain, kept = nn.Linear(1, 1, device=device), nn.Linear(1, 1, device=device)
        return nn.ModuleDict({"part": Part(1, 1, device=device), "plain": plain, "kept": kept})

    there = device if given == "there" else torch.device(given)
    model = make(there)
    dtypes = [layer.weight.dtype for layer in model.values()]
    assert (dtypes, device_of(model)) == ([torch.half, torch.bfloat16, torch.float32], there)


def test_a_view_of_a_parts_weight_follows_that_part(sim):
    @place(0)
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = place(1, dtype=torch.half)(lambda: nn.Linear(2, 2))()
            self.row = self.part.weight.detach()[1]

    model = Whole()
    assert model.row.data_ptr() == model.part.weight[1].data_ptr()


def test_the_classs_own_to_decides_the_cast_beside_a_device_too(device):
    @place(dtype=torch.half)
    class Careful(nn.Linear):
        def to(self, device, dtype=None):
            self.weight.data = self.weight.data.to(device, dtype)

    layer = Careful(1, 1, device=device)
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.half, torch.float32)
    assert device_of(layer) == device
