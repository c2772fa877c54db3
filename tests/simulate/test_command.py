import subprocess
import sys

import pytest

from tests.support import environment, needs_simulator

pytestmark = [needs_simulator, pytest.mark.slow]
PRELUDE = "import sys, torch\ndevice = torch.accelerator.current_accelerator(True)\n"


@pytest.fixture
def simulate(tmp_path):
    def call(code, *words):
        (tmp_path / "job.py").write_text(PRELUDE + code)
        command = [sys.executable, "-m", "placement", "simulate", *words]
        return subprocess.run(
            command, env=environment(), cwd=tmp_path, capture_output=True, text=True
        )

    return call


@pytest.mark.parametrize("program", [["job.py"], ["-mjob"]])
def test_arguments_and_the_exit_status_are_passed_on(program, simulate):
    code = "print(__name__, device, torch.accelerator.device_count(), sys.argv[1:]); sys.exit(7)"
    result = simulate(code, "--count", "3", *program, "--count", "-m", "--", "-h")
    assert result.stdout == "__main__ sim 3 ['--count', '-m', '--', '-h']\n"
    assert result.returncode == 7


@pytest.mark.parametrize(
    ("words", "count", "gibibytes"),
    [(["job.py"], 2, 16), (["--count=1", "--memory", "2GiB", "-m", "job"], 1, 2)],
)
def test_the_count_and_the_memory(words, count, gibibytes, simulate):
    code = "from placement import device_manager\n"
    code += "print(torch.accelerator.device_count(), *device_manager.memory(0), *sys.argv[1:])"
    result = simulate(code, *words, "--count", "5")
    size = gibibytes * 2**30
    assert (result.returncode, result.stdout) == (0, f"{count} {size} {size} --count 5\n")


def test_it_finds_a_forgotten_to(simulate):
    result = simulate("x, mask = torch.ones(2).to(device), torch.ones(2)\nx * mask", "job.py")
    assert result.returncode == 1
    assert "`mask` is on cpu" in result.stderr
    assert "runpy" not in result.stderr


def test_it_finds_an_out_of_memory(simulate):
    result = simulate("torch.ones(2**20, device=device)", "--memory= 1 mib", "job.py")
    assert "OutOfMemoryError: sim:0 is out of memory" in result.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["--memory", "lots", "job.py"], "--memory 'lots' is not a size"),
        (["--amp", "int8", "job.py"], "is not float16 or bfloat16"),
        (["--strict", "--as", "rocm", "job.py"], "invalid choice"),
    ],
)
def test_a_mistake_is_explained(words, complaint, simulate):
    result = simulate("", *words)
    assert result.returncode == 2
    assert complaint in result.stderr


def test_an_unchanged_call_of_the_compiler_works(simulate):
    code = "print(torch.compile(lambda x: x + 1)(torch.ones(1, device=device)).item())"
    assert simulate(code, "job.py").stdout == "2.0\n"


def test_the_program_stays_the_main_module(simulate):
    code = "import atexit, os, pickle\nclass Mine: ...\n"
    code += "atexit.register(lambda: print(bool(pickle.dumps(Mine)), os.path.isabs(__file__)))"
    assert simulate(code, "job.py").stdout == "True True\n"


def test_another_required_backend_is_no_silent_pass(simulate, monkeypatch):
    monkeypatch.setenv("PLACEMENT_BACKEND", "cpu")
    assert "unset it" in simulate("", "job.py").stderr
