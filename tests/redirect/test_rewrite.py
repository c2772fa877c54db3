"""The rewrite alone. Code that has nothing to do with CUDA must behave as it did."""

import ast
import sysconfig
from pathlib import Path

import pytest

from placement._redirect.rewrite.tree import rewrite


@pytest.mark.parametrize(
    "code",
    [
        "y = (x + 1).sum().relu()",
        "x.to(torch.float16), x.to(dtype=kind), x.to(y.dtype), x.type(torch.long)",
        "items.index(3), token.type == 'NAME', span.to - 1",
        "print('cuda', device), model.eval(), getattr(self, name)",
        "def f(x: torch.cuda.Stream) -> torch.cuda.Event: pass",
        "match x:\n    case torch.cuda.Stream(): pass",
        "@numba.njit\ndef f(x): return x.dtype.type(0)",
        "self.device = args.cuda = 1",
    ],
)
def test_what_names_no_device_is_not_marked(code):
    assert not rewrite(ast.parse(code))


@pytest.mark.parametrize("name", ["argparse", "dataclasses", "tarfile", "typing", "unittest/mock"])
def test_real_code_keeps_its_lines(name):
    source = Path(sysconfig.get_path("stdlib"), f"{name}.py").read_bytes()

    def lines(code):
        inner = (lines(each) for each in code.co_consts if hasattr(each, "co_lines"))
        return {line for *_, line in code.co_lines()}.union(*inner) - {None}

    tree = ast.parse(source)
    assert rewrite(tree)
    assert lines(compile(tree, name, "exec")) == lines(compile(source, name, "exec"))
