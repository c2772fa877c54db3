"""What the manager and its records show."""

import re

import torch

from placement import (
    device_manager,
)
from tests.support import start_simulator


def test_the_manager_and_an_info_print_as_tables(sim):
    assert re.search(r"^1 +sim:1 .* Simulated", str(device_manager), re.MULTILINE)
    assert re.search(r"^total_memory +16.0 GiB$", str(device_manager.info()), re.MULTILINE)


def test_a_bar_shows_what_its_text_says():
    taken = torch.empty(2**20, device=start_simulator()[0])
    start_simulator(memory=4 * torch.sim.memory_allocated(taken.device))
    assert re.search(r"width:(\d+)%.*? free of", device_manager._repr_html_())[1] == "75"
