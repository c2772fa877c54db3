"""Programs made at random: whatever code `explain` prints must give the values of one device."""

import ast
import gc
import random
import re
import runpy
import sys
import textwrap

import pytest
import torch

from placement import explain

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs columns in tracebacks")
PRELUDE = """\
import operator, types, torch
from torch import nn
from torch.nn import functional as F
from placement import to_device
torch.manual_seed(0)
base, there = torch.arange(1.0, 7).reshape(2, 3).clone(), torch.arange(3.0).to(DEVICE) + 1
layer, net = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3).to(DEVICE)
seen, relu, index = [], nn.Threshold(2, 0, inplace=True), torch.tensor([0]).to(DEVICE)
def bump(tensor, by):
    tensor.add_(1)
    return by
"""
# How the stray gets its name, around the statements that use it.
SCOPES = [
    ("t = base[0]\n{}", "t"),
    ("t = base[0] * 2\n{}\nseen.append(t)", "t"),
    ("t = base[0] * 2\nalias = t\n{}\nseen.append(alias)", "t"),
    ("for t in base:\n    {}", "t"),
    ("t = base[1]\nfor _ in range(2):\n    {}", "t"),
    ("def step(t):\n    {}\nstep(base[0])", "t"),
    ("t = base[0]\ndef step():\n    {}\nstep(), step()", "(t)"),
    ("batch = {{'x': base[0]}}\n{}", "batch['x']"),
    ("pair = (base[0], 1)\n{}", "pair[0]"),
    ("box = types.SimpleNamespace(x=base[0] * 2)\n{}\nseen.append(box.x)", "box.x"),
    ("for t in layer.parameters():\n    {}", "t"),
    ("state = layer.state_dict()\nt = state['bias']\n{}", "t"),
    ("t = torch.from_numpy(base.numpy()[0])\n{}", "t"),
]
MISTAKES = [
    "seen.append(T + there)",
    "seen.append(net(T))",
    "seen.append((T * 2).exp().log() - there)",
    "seen.extend([T * k + there for k in (1, 2)])",
    "seen.extend([each(there) for each in (net, layer)])",
    "seen.append(there * torch.tensor([each.sum() for each in there]) + T)",
    "seen.append(bump(T, T + there))",
    "seen.append(F.mse_loss(there, T.view(-1, 3)[0]))",
    "seen.append(relu(T) + there)",
    "seen.append(F.threshold(T, 2, 0, True) + there)",
    "T[index] = T[index] + 1",
    "T.copy_(0.5 * T + there)",
    "T.mul_(2).add_(there)",
    "T[...] += there",
    "T[..., there > 1] = 0",
    "torch.mul(there, 2, out=T.view(-1, 3)[0])",
    "torch._foreach_lerp_([T.view(-1, 3)[0]], [there], 0.5)",
    "operator.iadd(T, there)",
    "F.batch_norm(torch.stack([there, there * 3]), T.view(-1)[:3], there + 1, training=True)",
    "seen.append(nn.Sequential(nn.Threshold(2, 0, inplace=True), net)(T))",
]
AFTERWARDS = ["", "T.add_(1)", "T[0] = 9", "base.mul_(2)\nseen.append(T + 0)", "bump(T, 0)"]


def program(chance):
    scope, name = chance.choice(SCOPES)
    body = f"{chance.choice(MISTAKES)}\n{chance.choice(AFTERWARDS)}".strip()
    indent = re.search(r"( *)\{\}", scope)[1]
    body = re.sub(r"\bT\b", name.strip("()"), textwrap.indent(body, indent).lstrip())
    return f"{PRELUDE}{scope.format(body)}\n"


def followed(said, source):
    """As a reader would edit it. What is not for the failing line goes where the name is set."""
    lines, failing = source.splitlines(), int(re.search(r"\.py:(\d+), in", said)[1]) - 1
    added = []
    for fix in re.findall("^Fix: (.*)", said, re.MULTILINE):
        if new := re.fullmatch(r"make `(.*)\)` on the right device: pass it (.*)\.", fix):
            lines[failing] = lines[failing].replace(f"{new[1]})", f"{new[1]}, {new[2]})")
        elif new := re.fullmatch(r"replace `(.*)` with (.*)\.", fix):
            lines[failing] = re.sub(rf"(?<![\w.]){re.escape(new[1])}(?!\w)", new[2], lines[failing])
        elif new := re.search(r"(\S+ = )?to_device\(.*?\"\)", fix):
            is_here = new[1] and "is made" not in fix
            added.append((failing if is_here else ast.parse(source).body[-1].lineno - 1, new[0]))
    for number, statement in sorted(added, reverse=True):
        lines.insert(number, re.match(" *", lines[number])[0] + statement)
    return "\n".join(lines) + "\n"


@pytest.fixture
def outcome(tmp_path):
    """The program's values, or what `explain` says."""

    def of(source, device):
        script = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        script.write_text(source)
        try:
            with explain():
                names = runpy.run_path(str(script), {"DEVICE": device})
        except RuntimeError as error:
            return str(error)
        tensors = [names["base"], *names["layer"].parameters(), *names["seen"]]
        return [tensor.detach().cpu() for tensor in tensors]

    gc.freeze()  # or each explanation would search the whole test session for aliases
    yield of
    gc.unfreeze()


@pytest.mark.parametrize("seed", range(4))
def test_a_printed_fix_gives_the_values_of_one_device(seed, outcome, sim):
    chance, mended = random.Random(seed), 0
    for source in (program(chance) for _ in range(60)):
        expected, got, rounds = outcome(source, "cpu"), outcome(source, "sim:0"), 0
        while isinstance(got, str) and (edited := followed(got, source)) != source:
            assert rounds < 4, got
            source, got, rounds = edited, outcome(edited, "sim:0"), rounds + 1
        if isinstance(got, str):
            assert "Device mismatch at" in got, source
        else:
            torch.testing.assert_close(got, expected, msg=source)
            mended += 1
    assert mended >= (45 if sys.version_info < (3, 12) else 40)  # a comprehension has no frame


def test_what_may_be_written_gets_words_and_the_line_that_made_it(outcome, sim):
    source = f"""{PRELUDE}def normalise(mean):
    return F.batch_norm(torch.stack([there, there]), mean, there, training=True)
running = torch.zeros(3)
normalise(running)"""
    fix = outcome(source, "sim:0").partition("Fix: ")[2]
    assert re.match(r"put `running` on sim:0 where it is first made \(.*\.py:14\)", fix)
    assert "to_device" not in fix


@pytest.mark.parametrize("new", ["torch.tensor(losses)", "torch.arange(there.max())"])
def test_a_new_tensor_is_on_the_host_wherever_its_numbers_were(new, outcome, sim):
    assert f"`{new}` is on cpu" in outcome(f"{PRELUDE}losses = list(there)\nthere * {new}", "sim:0")


def test_a_comprehensions_variable_is_not_taken_for_an_outer_one(outcome, sim):
    said = outcome(f"{PRELUDE}t = torch.ones(3)\n[t + there for t in base]", "sim:0")
    assert "t = to_device(t" not in said
