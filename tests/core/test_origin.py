"""Whose a file is."""

import json
import os

import pytest
import torch

import placement
from placement._core.origin import Owner, origin_of
from tests.support import run_code


@pytest.mark.parametrize(
    ("file", "owner", "module"),
    [
        (json.__file__, Owner.PYTHON, ""),
        ("<frozen runpy>", Owner.PYTHON, ""),
        (torch.nn.__file__, Owner.TORCH, ""),
        (placement.__file__, Owner.PLACEMENT, ""),
        (pytest.__file__, Owner.LIBRARY, "pytest.__init__"),
        ("project/.venv/lib/site-packages/kit/io.py", Owner.LIBRARY, "kit.io"),
        ("project/train.py", Owner.USER, ""),
        ("<string>", Owner.USER, ""),
        (os.path.dirname(placement.__file__) + "_notes/train.py", Owner.USER, ""),
    ],
    ids=range(9),
)
def test_each_owner(file, owner, module):
    origin = origin_of(file)
    assert (origin.owner, origin.module) == (owner, module)
    assert origin.reason


def test_asking_imports_nothing():
    code = """
        import sys
        from placement._core.origin import origin_of
        before = set(sys.modules)
        origin_of("train.py"), origin_of(sys.modules["os"].__file__)
        print(set(sys.modules) - before)
    """
    assert run_code(code) == "set()\n"


@pytest.mark.skipif(os.name == "nt", reason="makes a link")
def test_the_standard_library_is_known_by_a_link_to_it_as_with_homebrew(tmp_path):
    (tmp_path / "opt").symlink_to(os.path.dirname(os.__file__))
    assert origin_of(str(tmp_path / "opt" / "argparse.py")).owner is Owner.PYTHON
