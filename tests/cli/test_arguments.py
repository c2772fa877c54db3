"""How the installed `placement` script reads its arguments."""

import pkgutil
import re
import sys

import pytest

from tests.support import ROOT

# An installed `placement` script names it, and an editable install never rewrites that script.
ENTRY_POINT = "placement._cli:main"


@pytest.fixture
def command(monkeypatch):
    """Call the entry point as an installed script does, and return the exit status."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["placement", *words])
        with pytest.raises(SystemExit) as caught:
            sys.exit(pkgutil.resolve_name(ENTRY_POINT)())
        return caught.value.code or 0

    return call


def test_the_script_is_declared():
    assert re.search(rf'^placement = "{ENTRY_POINT}"$', (ROOT / "pyproject.toml").read_text(), re.M)


def test_the_entry_point_reads_the_command_line(command, capsys):
    assert command("--version") == 0
    assert capsys.readouterr().out.startswith("placement ")


@pytest.mark.parametrize(
    "words",
    [
        ["--no-such-flag"],
        ["--json", "doctor"],
        ["simulate", "-m"],
        ["simulate", "--count", "many", "-m", "job"],
        ["--json", "simulate", "-m", "job"],
    ],
    ids=" ".join,
)
def test_a_mistake_exits_with_2(words, command):
    assert command(*words) == 2


def test_another_required_backend_exits_with_2(command, monkeypatch):
    monkeypatch.setenv("PLACEMENT_BACKEND", "cpu")
    assert command("simulate", "-m", "job") == 2


@pytest.mark.parametrize("flag", ["--count", "--memory", "-m MODULE"])
def test_the_help_names_each_flag(flag, command, capsys):
    assert command("simulate", "--help") == 0
    assert flag in capsys.readouterr().out
