import argparse
import copy
import dataclasses
import functools
import importlib
import json
import operator
import pickle
import types
from itertools import groupby
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch
import torch.cuda as gpu
from torch import cuda as imported_cuda
from torch import device as make_device
from torch import nn
from torch.cuda import is_available as has_gpu
from truth import card, needs_two_cards, not_on, place_of

X = torch.ones(2)
NAME, INDEX = "".join(["cu", "da:0"]), 0


class Layer(nn.Linear):
    pass


class Forwarding(nn.Linear):
    def __init__(self, **options):
        super().__init__(2, 2, **options)


class Overriding(nn.Linear):
    def cuda(self, device=None):
        self.was_asked = True
        return super().cuda(device)

    def to(self, *arguments):
        return self.cuda()


def within(context):
    with context:
        return torch.ones(2)


MAKERS = [
    lambda: X.cuda(),
    lambda: X.cuda(INDEX, True),
    lambda: X.cuda(device=NAME, non_blocking=True),
    lambda: X.to(NAME),
    lambda: X.to(INDEX),
    lambda: X.to(numpy.int64(0)),
    lambda: X.to(NAME, torch.float16, True),
    lambda: X.to(device=NAME, dtype=torch.float16),
    lambda: X.to(*[NAME]),
    lambda: X.to(X.cuda()),
    lambda: X.to(X.cuda().device),
    lambda: X.to(str(X.cuda().device)),
    lambda: X.to(make_device(type="cuda", index=0)),
    lambda: X.to(torch.device(0)),
    lambda: torch.Tensor.cuda(X),
    lambda: torch.Tensor.to(X, "cuda"),
    lambda: next(map(torch.Tensor.cuda, [X])),
    lambda: next(map(X.to, [NAME])),
    lambda: getattr(X, "cuda")(),  # noqa: B009
    lambda: functools.partial(torch.zeros, device=NAME)(2),
    lambda: functools.partial(X.to, NAME)(),
    lambda: operator.methodcaller("to", NAME)(X),
    lambda: torch.zeros(2, **{"device": INDEX}),  # noqa: PIE804
    lambda: torch.zeros_like(X, device=NAME),
    lambda: torch.tensor([1], device=X.cuda().device.type),
    lambda: torch.as_tensor(numpy.ones(2, "float32"), device=NAME),
    lambda: X.new_ones(2, device=NAME),
    lambda: X.type(torch.cuda.FloatTensor),
    lambda: X.type("torch.cuda.LongTensor"),
    lambda: torch.cuda.FloatTensor(2).zero_(),
    lambda: gpu.LongTensor([1]),
    lambda: within(torch.device("cuda")),
    lambda: nn.Linear(2, 2, True, "cuda").weight,
    lambda: nn.Linear(2, 2).type(torch.cuda.HalfTensor).weight,
    lambda: Layer(2, 2, device=NAME).weight,
    lambda: Forwarding(device=NAME).weight,
    lambda: Overriding(2, 2).to().weight,
    lambda: nn.Linear(2, 2, device="meta").to_empty(device=NAME).weight,
    lambda: nn.utils.rnn.pack_sequence([X]).cuda().data,
    lambda: nn.utils.rnn.pack_sequence([X]).to(NAME).data,
    lambda: eval("X.cuda()"),
    lambda: eval("x.to(d)", {"__builtins__": {}, "x": X, "d": NAME}),
    lambda: eval(compile("X.cuda()", "<mine>", "eval")),
]


@pytest.mark.parametrize("make", MAKERS)
def test_each_spelling_gives_a_tensor_on_the_card(make):
    tensor = make()
    assert place_of(tensor) == card()
    assert tensor.is_cuda


@pytest.mark.parametrize(
    "ask",
    [
        lambda: torch.cuda.is_available(),
        lambda: gpu.is_available(),
        lambda: imported_cuda.is_available(),
        lambda: has_gpu(),
        lambda: getattr(torch, NAME[:4]).is_available(),
        lambda: importlib.import_module("torch.cuda").is_available(),
        lambda: torch.get_device_module("cuda").is_available(),
        lambda: X.cuda().device.type == "cuda",
        lambda: X.cuda().device == torch.device("cuda", 0),
        lambda: X.cuda().device.index == X.cuda().get_device() == torch.cuda.current_device() == 0,
        lambda: torch.device("cuda").index is None,
        lambda: str(X.cuda().device) == f"{torch.device(NAME)}" == "cuda:0",
        lambda: str(torch.device("cuda")) == format(torch.device("cuda")) == "cuda",
        lambda: f"{torch.device('cuda')!r}" == repr(torch.device("cuda")) == "device(type='cuda')",
        lambda: "{}".format(X.cuda().device) == "%s" % X.cuda().device == "cuda:0",  # noqa: UP031, UP032
        lambda: f"{torch.device('cuda')}:{0}" == "%s:%d" % (torch.device("cuda"), 0) == "cuda:0",  # noqa: UP031
        lambda: X.to(X.cuda().device.__str__()).is_cuda,
        lambda: (torch.get_device(X.cuda()), torch.get_device(X)) == (0, -1),
        lambda: operator.attrgetter("is_cuda", "device.type")(X.cuda()) == (True, "cuda"),
        lambda: copy.deepcopy(torch.device("cuda")) == torch.device("cuda"),
        lambda: pickle.loads(ForkingPickler.dumps(torch.device("cuda"))) == torch.device("cuda"),
        lambda: f"train --device={X.cuda().device}" == "train --device=cuda:0",
        lambda: not X.cuda().to("cpu:1").is_cuda and not X.to(torch.device("cpu", 1)).is_cuda,
        lambda: torch.device("cpu:1") != torch.device("cpu:2"),
        lambda: torch._C._nn._parse_to(0)[0] == torch.device("cuda", 0),
        lambda: torch._C._nn._parse_to("cuda")[0] == torch.device("cuda"),
        lambda: dataclasses.field(default=str).default is str,
        lambda: list(map(str, [X.cuda().device, 1])) == ["cuda:0", "1"],
        lambda: list(map("{}".format, [X.cuda().device, 1])) == ["cuda:0", "1"],
        lambda: "%(d)s:%(n)d" % {"d": torch.device("cuda"), "n": 1} == "cuda:1",  # noqa: UP031
        lambda: "{d}".format_map({"d": X.cuda().device}) == "cuda:0",
        lambda: "on {0.type}".format(X.cuda().device) == "on cuda",  # noqa: UP030, UP032
        lambda: f"{X.cuda().device}" == "cuda:0",
        lambda: list(map(operator.attrgetter("type"), [X.cuda().device])) == ["cuda"],
        lambda: isinstance(operator.attrgetter("type"), operator.attrgetter),
        lambda: "{}".format.__name__ == "format" and b"placement" not in pickle.dumps("{}".format),
        lambda: ["{}".format][0](X.cuda().device) == "cuda:0",
        lambda: next(groupby([X.cuda().device], key=operator.attrgetter("type")))[0] == "cuda",
        lambda: "{}".format(*[X.cuda().device]) == "cuda:0",
        lambda: json.dumps(X.cuda().device, default=str) == '"cuda:0"',
        lambda: torch.backends.cuda.is_built() and torch.backends.cudnn.is_available(),
        lambda: isinstance(torch.cuda.current_stream().cuda_stream, int),
        lambda: str(X.cuda().cpu().device) == torch.device("cpu").type == "cpu",
        lambda: X.cuda().type() == "torch.cuda.FloatTensor",
        lambda: isinstance(X.cuda(), torch.cuda.FloatTensor),
        lambda: not isinstance(X.cuda().long(), torch.cuda.FloatTensor),
        lambda: not X.cuda().cpu().is_cuda,
        lambda: X.cuda().cpu().is_cpu and not X.cuda().is_cpu,
        lambda: not X.cuda().type(torch.FloatTensor).is_cuda,
        lambda: not torch.from_numpy(numpy.ones(2)).is_cuda,
        lambda: X.cuda().to("cpu").get_device() == -1,
        lambda: X.pin_memory().is_pinned() and not X.is_pinned(),
        lambda: torch.empty(2, pin_memory=True).is_pinned(),
        lambda: nn.utils.rnn.pack_sequence([X]).cuda().is_cuda,
    ],
)
def test_each_question_has_cudas_answer(ask):
    assert ask() is True


def test_compiled_code_fills_a_template_with_cudas_name():
    def name(x):
        return x + 1, "{}".format(x.device), "%s:%d" % (x.device.type, 1)  # noqa: UP031, UP032

    assert torch.compile(name, backend="eager")(X.cuda())[1:] == ("cuda:0", "cuda:1")


@pytest.mark.parametrize("dev", ["cuda", 0])
def test_a_device_by_position_may_be_called_dev(dev):
    assert nn.Transformer.generate_square_subsequent_mask(2, dev).is_cuda


def test_a_star_import_is_redirected():
    variables = {}
    exec("from torch.cuda import *\nanswer = is_available()", variables)
    assert variables["answer"]


def test_a_mock_of_torch_cuda_is_seen(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert not torch.cuda.is_available()


def test_a_mock_on_the_module_itself_is_undone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 9)
        assert torch.cuda.device_count() == 9
    assert torch.cuda.device_count() < 9


def test_the_default_device():
    torch.set_default_device("cuda")
    try:
        assert place_of(torch.ones(2)) == card()
    finally:
        torch.set_default_device(None)


@pytest.mark.filterwarnings("ignore:.*set_default_tensor_type")
def test_the_default_tensor_type_reaches_the_old_constructor():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        made = [torch.ones(2), torch.Tensor([1, 2])]
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert [place_of(each) for each in made] == [card(), card()]
    assert place_of(torch.Tensor([1, 2])) == "cpu"


@needs_two_cards
def test_cuda_with_no_index_is_the_current_card():
    with torch.cuda.device(1):
        inside = X.cuda()
    assert place_of(inside) == card(1)
    assert place_of(X.cuda()) == card(0)


@needs_two_cards
def test_a_default_device_with_no_index_follows_the_current_card():
    with torch.device("cuda"), torch.cuda.device(1):
        assert place_of(torch.ones(2)) == card(1)


def test_a_card_that_is_not_there_is_an_error_only_when_it_is_used():
    missing = torch.device("cuda", torch.cuda.device_count())
    with pytest.raises(RuntimeError, match="device"):
        X.to(missing)


def test_a_tensor_that_names_no_device_is_on_the_host():
    assert not torch.ones(2).is_cuda


@not_on("xla", "it has no generator objects")
def test_a_generator():
    def draw():
        return torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1))

    assert draw().tolist() == draw().tolist()


@pytest.mark.parametrize(
    "seed", [lambda n: torch.manual_seed(n), gpu.manual_seed, gpu.manual_seed_all]
)
def test_a_seed_repeats_the_cards_numbers(seed):
    def draw():
        seed(3)
        return torch.rand(2, device="cuda").tolist()

    assert draw() == draw()


def test_a_random_state_is_restored():
    state = torch.cuda.get_rng_state()
    first = torch.rand(2, device="cuda").tolist()
    torch.cuda.set_rng_state(state)
    assert torch.rand(2, device="cuda").tolist() == first


def test_forked_random_numbers_leave_no_trace():
    with torch.random.fork_rng(devices=[0]):
        first = torch.rand(2, device="cuda").tolist()
    assert torch.rand(2, device="cuda").tolist() == first


def test_a_device_is_passed_by_position_under_any_name():
    where = "cuda" if torch.cuda.is_available() else "cpu"
    assert torch.nn.Linear(1, 1, True, where).weight.is_cuda


def test_the_programs_own_objects_and_strings_are_left_alone():
    class Mine:
        type, index, is_cuda = "cpu", 7, "perhaps"

        def cuda(self, device="cuda"):
            return device

        to = cuda

    def describe(device, fused, pin_memory):
        return device, fused, pin_memory

    mine = Mine()
    assert (mine.cuda(), mine.to("cuda:1"), mine.to(device=0)) == ("cuda", "cuda:1", 0)
    assert (mine.type, mine.index, mine.is_cuda) == ("cpu", 7, "perhaps")
    assert describe(device="cuda", fused=True, pin_memory=True) == ("cuda", True, True)
    assert argparse.Namespace(cuda=True, device="cuda").device == "cuda"
    assert vars(types.SimpleNamespace(device=0)) == {"device": 0}


def test_what_torch_only_passes_on_keeps_its_string():
    def scale(x, device):
        return x * (device == "cuda")

    from torch.utils.checkpoint import checkpoint

    assert checkpoint(scale, X, device="cuda", use_reentrant=False).tolist() == [1, 1]


def test_a_pattern_sees_cuda():
    def kind_of(tensor):
        match tensor.device:
            case torch.device(type="cpu"):
                return "host"
            case torch.device(type="cuda", index=index):
                return index

    assert (kind_of(X), kind_of(X.cuda()), torch.Tensor.get_device(X.cuda())) == ("host", 0, 0)
