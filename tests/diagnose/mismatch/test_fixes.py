"""Each fix that `explain` prints is applied to the program, which must then run."""

import re
import runpy
import sys
import textwrap

import pytest

from placement import device_manager, explain

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs columns in tracebacks")
PRELUDE = """
import collections, dataclasses, types, torch
from torch import nn
from torch.nn import functional as F
from placement import set_device, to_device
x, there = torch.ones(2, 3), torch.ones(2, 3, device="sim:0")
net = nn.Linear(3, 3)
def stepped(net, **options):
    optimizer = torch.optim.Adam(net.parameters(), **options)
    net(x.to(net.weight.device)).sum().backward()
    optimizer.step()
    return optimizer
"""
DERIVED = """
class Derived(nn.Linear):
    def forward(self, x):
        return {}
net = Derived(3, 3)
net.table = torch.ones(3)
"""
# Each with all that its fixes should name.
PROGRAMS = {
    "an input": ("to_device(net, 0)\nnet(x)", ["x"]),
    "a model": ("net(there)", ["net"]),
    "an input on another device": ("to_device(net, 1)\nnet(there)", ["there"]),
    "an input that the line moves": ("net(x.to('sim:0'))", ["net"]),
    "an input that to_device moves": ("net(to_device(x))", ["net"]),
    "an input that the line moves wrongly": (
        "to_device(net, 0)\nnet(x.to('sim:1'))",
        ["x.to('sim:1')"],
    ),
    "a label beside a moved input": (
        "y = torch.tensor([0, 1])\nF.cross_entropy(to_device(net)(x.to('sim:0')), y)",
        ["y"],
    ),
    "an ingredient": ("there + (2 * x.flip(0))[:, :1]", ["x"]),
    "a new tensor": ("there * torch.ones(x.shape[1])", ["torch.ones(x.shape[1])"]),
    "a transformed input": ("net = to_device(nn.Sequential(nn.ReLU(), net))\nnet(x)", ["x"]),
    "a split model": (
        "net = nn.Sequential(net.to('sim:0'), nn.Linear(3, 3).to('sim:1'))\nnet(there)",
        ["net"],
    ),
    "a stale optimizer": (
        "optimizer = stepped(to_device(net))\nset_device(1); to_device(net)\noptimizer.step()",
        ["optimizer"],
    ),
    "a stale foreach optimizer": (
        "optimizer = stepped(to_device(net), foreach=True)\nto_device(net, 1)\noptimizer.step()",
        ["optimizer"],
    ),
    "an optimizer left on the device": (
        "optimizer = stepped(to_device(net))\nnet.cpu()\noptimizer.step()",
        ["optimizer"],
    ),
    "super with a stray input": (DERIVED.format("super().forward(x)") + "to_device(net)(x)", ["x"]),
    "super with an unmoved model": (DERIVED.format("super().forward(x)") + "net(there)", ["net"]),
    "super beside an attribute": (
        DERIVED.format("super().forward(x) * self.table") + "net.to('sim:0')\nnet(there)",
        ["net"],
    ),
    "super beside a new tensor": (
        DERIVED.format("super().forward(x) + torch.ones(3)") + "to_device(net)(there)",
        ["torch.ones(3)"],
    ),
    "a helper's tensor": (
        DERIVED.format("x * self.helper.table")
        + "net.helper = type('Helper', (), {})()\nnet.helper.table = x\nto_device(net)(there)",
        ["self.helper.table"],
    ),
    "an item": ("batch = {'x': x}\nthere + batch['x']", ["batch['x']"]),
    "a tuple's item": ("pair = (x, 1)\nthere + pair[0]", ["pair"]),
    "a global": ("def f():\n    return there + x\nf()", ["x"]),
    "a sum": ("total = torch.zeros(2, 3)\ntotal += there", ["there"]),
    "a write through a loop's variable": (
        "for row in x:\n    row.mul_(2).add_(there[0])",
        ["there[0]"],
    ),
    "a CPU generator": (
        "g = torch.Generator()\nthere + torch.randn(3, generator=g)",
        ["torch.randn(3, generator=g)"],
    ),
    "labels that a list also holds": (
        "data = [torch.tensor([0, 1])]\nfor labels in data:\n    F.cross_entropy(there, labels)",
        ["labels"],
    ),
    "a scalar": ("one = torch.tensor(1.0)\ntorch.stack([there.sum(), one])", ["one"]),
    "a function on one line": ("to_device(net)\ndef f(x): return net(x)\nf(x)", ["x"]),
    "an attribute that forward makes": (
        DERIVED.format("[0 for self.table in [torch.ones(3)]] and x * self.table")
        + "to_device(net)(there)",
        ["self.table"],
    ),
    "an input beside a default device": (
        "with torch.device('sim:0'):\n    x + torch.ones(3)",
        ["x"],
    ),
    "a table that is indexed": ("rows = torch.tensor([0], device='sim:0')\nx[rows]", ["x"]),
}


@pytest.fixture
def failure(tmp_path, sim):
    def of(source):
        script = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        script.write_text(source)
        device_manager.refresh()
        try:
            with explain():
                runpy.run_path(str(script))
        except RuntimeError as error:
            return str(error)
        return None

    return of


def applied(fix, source, number):
    """Do as a reader would: edit the failing line, or add a statement before it or at the end."""
    lines = source.splitlines()
    if new := re.fullmatch(r"make `(.*)\)` on the right device: pass it (.*)\.", fix):
        return source.replace(f"{new[1]})", f"{new[1]}, {new[2]})")
    if wrapped := re.fullmatch(r"replace `(.*)` with (.*)\.", fix):
        lines[number - 1] = lines[number - 1].replace(wrapped[1], wrapped[2])
        return "\n".join(lines)
    statement = re.search(r"(\S+ = )?to_device\(.*?\"\)", fix)[0]
    if " = " not in statement or "is made" in fix:
        number = len(lines)
    indent = re.match(" *", lines[number - 1])[0]
    return "\n".join([*lines[: number - 1], indent + statement, *lines[number - 1 :]])


@pytest.mark.parametrize(("program", "culprits"), PROGRAMS.values(), ids=PROGRAMS)
def test_the_fix_ends_the_error(program, culprits, failure):
    source = PRELUDE + program
    said = failure(source)
    fixes = re.findall("^Fix: (.*)", said, re.MULTILINE)
    assert [
        re.search(r'(?:to_device\(|make `)(.*?)(?:, "|` on)', f)[1] for f in fixes
    ] == culprits, said
    for fix in fixes:
        source = applied(fix, source, int(re.search(r"\.py:(\d+), in", said)[1]))
    assert failure(source) is None


def test_where_it_cannot_tell_it_lists_the_operands_and_gives_no_fix(failure):
    program = """
        def first(): return x
        def second(): return there
        first() + second()
    """
    said = failure(PRELUDE + textwrap.dedent(program))
    assert "`first()` is a temporary\n  `second()` is a temporary" in said
    assert "Fix:" not in said


def test_a_trained_tensor_is_moved_only_where_it_is_used(failure):
    said = failure(PRELUDE + "weight = nn.Parameter(x)\nthere * weight")
    assert 'Fix: replace `weight` with to_device(weight, "sim:0").' in said


@pytest.mark.parametrize(
    "program",
    [
        "net.to('meta')\nthere * net.bias",
        "from placement import place\ntable = place('cpu')(lambda: net)()\ntable(there)",
    ],
)
def test_weights_on_meta_or_placed_on_purpose_get_no_fix(program, failure):
    assert "Fix:" not in failure(PRELUDE + program)


@pytest.mark.parametrize(
    "program",
    [
        "norm = nn.BatchNorm1d(3)\nmean = norm.running_mean\nnorm(there)",
        "shadow = net.state_dict()\nnet(there)",
    ],
)
def test_a_model_whose_tensors_are_held_elsewhere_gets_words(program, failure):
    assert re.findall(r"Fix: (\w+)", failure(PRELUDE + program)) == ["put"]
