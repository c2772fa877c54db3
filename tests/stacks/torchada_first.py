"""A pytest plug-in: imports torchada before any of our code has looked at torch."""

import sys

import torchada  # noqa: F401

assert not {"placement._move", "placement._core.torch_facts"} & sys.modules.keys()
