"""Runs each block of the manual's Python alone, on the simulator."""

import re
import sys

import pytest

from tests.support import ROOT, needs_simulator, run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    )
]


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_runs_alone(block, tmp_path):
    script = tmp_path / "test_block.py"
    script.write_text(f"{block}\nprint('reached the end')\n")
    if "def test_" in block:
        assert "passed" in run("-m", "pytest", script, cwd=tmp_path)
    else:
        assert "reached the end" in run(script, cwd=tmp_path, PLACEMENT_BACKEND="sim")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@needs_simulator
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_recipe_for_a_large_checkpoint_has_the_weights_once(tmp_path):
    (block,) = (each.values[0] for each in BLOCKS if "mmap=True" in each.values[0])
    saving, loading = block.replace("64, 64", "8192, 4096").split("model = make_model()")
    size = 8192 * 4096 * 4
    # The simulated device's memory is private too, and a mapped file's is not.
    watch = f"""
import threading
def private_bytes():
    (line,) = (line for line in open("/proc/self/status") if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024
def watch():
    while True:
        seen.append(private_bytes())
place(direct=True)(lambda: torch.nn.Linear(1, 1))()
seen = [private_bytes()]
threading.Thread(target=watch, daemon=True).start()
model = make_model(){loading}
print((max(*seen, private_bytes()) - seen[0]) / {size})
"""
    peak = float(run("-c", saving + watch, cwd=tmp_path, PLACEMENT_BACKEND="sim"))
    assert 0.9 < peak < 1.3
