"""Runs the manual's Python, a page at a time, on the simulator."""

import re

import pytest

from tests.support import ROOT, needs_simulator, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_in(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@needs_simulator
@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    script = tmp_path / "test_page.py"
    script.write_text(f"{python_in(page)}\nprint('reached the end')\n")
    assert "reached the end" in run(script, cwd=tmp_path, PLACEMENT_BACKEND="sim")
    if "def test_" in script.read_text():
        assert "passed" in run("-m", "pytest", script, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
