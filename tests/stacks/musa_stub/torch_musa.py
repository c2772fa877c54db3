"""Puts the simulator behind torchada, and loads nothing of ours that moves or chooses."""

from placement._simulator.install import install
from placement._simulator.settings import Settings

install("musa", Settings())
