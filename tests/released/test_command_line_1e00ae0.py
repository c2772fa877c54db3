"""`placement simulate`, the JSON's values, and the function that installed scripts call."""

import json
import pkgutil
import re
import sys

import pytest
import torch

from tests.support import ROOT, needs_simulator, run, start_simulator

# An installed `placement` script names it, and an editable install never rewrites that script.
ENTRY_POINT = "placement._cli:main"
JOB = """
import json, sys, torch

device = torch.accelerator.current_accelerator()

from placement import device_manager

facts = {"name": __name__, "device": device.type, "arguments": sys.argv[1:]}
facts |= {"count": torch.accelerator.device_count(), "memory": device_manager.memory(0)[1]}
print(json.dumps(facts))
"""


@pytest.fixture
def command(monkeypatch):
    """Call the entry point as an installed script does, and return the exit status."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["placement", *words])
        with pytest.raises(SystemExit) as caught:
            sys.exit(pkgutil.resolve_name(ENTRY_POINT)())
        return caught.value.code or 0

    return call


@pytest.fixture
def simulate(tmp_path):
    def call(*words, ending="", status):
        (tmp_path / "job.py").write_text(JOB + ending)
        return json.loads(run("-m", "placement", "simulate", *words, cwd=tmp_path, status=status))

    return call


def test_the_script_is_declared():
    assert re.search(rf'^placement = "{ENTRY_POINT}"$', (ROOT / "pyproject.toml").read_text(), re.M)


def test_the_entry_point_reads_the_command_line(command, capsys):
    assert command("--version") == 0
    assert capsys.readouterr().out.startswith("placement ")


@needs_simulator
@pytest.mark.slow
def test_a_script_with_the_defaults(simulate):
    facts = simulate("job.py", "--count", "5", "-m", status=0)
    assert facts["name"] == "__main__"
    assert facts["device"] == "sim"
    assert facts["count"] == 2
    assert facts["memory"] == 16 * 2**30
    assert facts["arguments"] == ["--count", "5", "-m"]


@needs_simulator
def test_a_module_with_options_and_its_own_exit_status(simulate):
    words = "--count", "3", "--memory", "2GiB", "-m", "job", "--epochs", "1"
    facts = simulate(*words, ending="sys.exit(7)", status=7)
    assert facts["name"] == "__main__"
    assert facts["count"] == 3
    assert facts["memory"] == 2 * 2**30
    assert facts["arguments"] == ["--epochs", "1"]


@needs_simulator
@pytest.mark.slow
def test_a_program_that_fails_exits_with_1(simulate):
    forgetful = "torch.ones(2, device=device) * torch.ones(2)"
    assert simulate("--count=1", "job.py", ending=forgetful, status=1)["count"] == 1


@pytest.mark.parametrize(
    "words",
    [
        ["simulate"],
        ["simulate", "-m"],
        ["simulate", "missing.py"],
        ["simulate", "--count", "many", "-m", "job"],
        ["simulate", "--memory", "lots", "-m", "job"],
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


def test_the_json_gives_names_and_nulls(command, capsys):
    start_simulator(amp_dtype=torch.bfloat16)
    assert command("--json") == 0
    first = json.loads(capsys.readouterr().out)["devices"][0]
    assert first["amp_dtype"] == "bfloat16"
    assert first["warp_size"] is None


def test_the_json_has_no_default_if_a_launcher_names_none(command, capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "5")
    start_simulator()
    assert command("--json") == 0
    listing = json.loads(capsys.readouterr().out)
    assert listing["default"] is None
    assert [device["default"] for device in listing["devices"]] == [False] * 3
