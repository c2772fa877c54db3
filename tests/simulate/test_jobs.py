"""What `placement simulate` does around the program: its children, its verdict and its report."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.project import needs_the_startup_file
from tests.support import environment, needs_simulator

pytestmark = [needs_simulator, pytest.mark.slow]
AS_CUDA = ("--as", "cuda")
UNUSED = "no process used a simulated device"
NAME_IT = (
    "import torch; print(torch.ones(1, device=torch.accelerator.current_accelerator()).device)"
)


@pytest.fixture
def simulate(tmp_path):
    def call(code, *options, **variables):
        (tmp_path / "job.py").write_text(textwrap.dedent(code).lstrip())
        command = [sys.executable, "-m", "placement", "simulate", *options, "job.py"]
        return subprocess.run(
            command,
            env=environment(tmp_path, TMPDIR=str(tmp_path), **variables),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return call


@pytest.mark.parametrize(("mode", "name"), [(AS_CUDA, "cuda:0"), ((), "sim:0")])
def test_children_are_simulated_whatever_their_environment(mode, name, simulate):
    code = f"""
        import multiprocessing, os, subprocess, sys
        if __name__ == "__main__":
            kept = {{k: v for k, v in os.environ.items() if k.endswith("HOME")}}
            subprocess.run([sys.executable, "-c", {NAME_IT!r}], env=kept)
            os.environ.clear()
            os.environ.update(kept)
            child = multiprocessing.get_context("spawn").Process(target=exec, args=({NAME_IT!r},))
            child.start()
    """
    result = simulate(code, "--strict", *mode)
    assert result.stdout.split() == [name, name]
    assert result.returncode == 0


@needs_the_startup_file
def test_a_shells_python_is_simulated_though_the_path_is_replaced(simulate):
    code = f"""
        import os, shlex, sys
        os.environ["PYTHONPATH"] = "mine"
        os.system(shlex.join([sys.executable, "-c", {NAME_IT!r}]))
        os.system("PYTHONPATH=. " + shlex.join([sys.executable, "-c", {NAME_IT!r}]))
    """
    result = simulate(code)
    assert result.stdout == "sim:0\n" * 2


def test_a_child_runs_the_users_sitecustomize_and_imports_no_torch(simulate, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'")
    child = "import sys; print(sys.modules['sitecustomize'].MINE, 'torch' in sys.modules)"
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert simulate(code).stdout == "mine False\n"


def test_a_child_may_import_this_library_first_and_gets_explanations(simulate, tmp_path):
    (tmp_path / "child.py").write_text(
        "from placement import to_device\nimport torch\n"
        "x, mask = to_device(torch.ones(2)), torch.ones(2)\nx * mask"
    )
    code = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    assert "`mask` is on cpu" in simulate(code, *AS_CUDA).stderr


@pytest.mark.parametrize(
    ("ending", "options", "status"),
    [
        ("", [], 0),
        ("", ["--strict"], 1),
        ("sys.exit(7)", ["--strict"], 7),
        ("sys.exit(256)", ["--strict"], 1),
        ("raise KeyboardInterrupt", ["--strict", "--report"], -2),
        ("kept.flush(); os.execvp('true', ['true'])", ["--strict"], 1),
        ("kept.flush(); os.execvp('sh', ['sh', '-c', 'exit 7'])", ["--strict"], 7),
        ("kept.flush(); os._exit(0)", ["--strict"], 1),
        ("kept.flush(); os.execv(sys.executable, [sys.executable, '-c', ''])", [], 0),
    ],
)
def test_a_run_that_used_no_device_is_told_so(ending, options, status, simulate, tmp_path):
    result = simulate(
        f"import os, sys; kept = open('kept', 'w'); kept.write('all'); {ending}", *options
    )
    assert result.stderr.count(UNUSED) == 1
    assert result.returncode == status
    assert (tmp_path / "kept").read_text() == "all"
    assert not list(tmp_path.glob("placement-*"))


def test_work_counts_even_in_a_child_that_is_killed_as_the_program_ends(simulate):
    child = f"{NAME_IT}; import os; os.kill(os.getpid(), 9)"
    code = f"""
        import atexit, subprocess, sys
        atexit.register(subprocess.run, [sys.executable, "-c", {child!r}])
    """
    result = simulate(code, "--strict", "--report")
    assert result.returncode == 0
    assert "Peak memory: 4 B on sim:0." in result.stderr


def test_the_report_adds_up_processes_and_blames_the_programs_lines(simulate):
    code = """
        import os, torch
        child = os.fork()
        x = torch.ones(256).cuda(1)
        for _ in range(3):
            torch.nn.utils.clip_grad_norm_([x], 1.0), torch.testing.assert_close(x, x)
        x[x > 0]
        x * 2
        os.waitpid(child, 0) if child else os._exit(0)
    """
    said = simulate(code, *AS_CUDA, "--report").stderr.splitlines()
    rows = {row.split()[-1]: row.split()[:-1] for row in said[2:-1]}
    assert set(rows) == {"job.py:3", "job.py:5", "job.py:6"}
    assert rows["job.py:3"] == ["2", "2", "-", "-", "2.0", "KiB"]
    assert rows["job.py:6"] == ["2", "-", "-", "-", "-"]
    assert said[-1].endswith("KiB on cuda:1.")


def test_the_visibility_variable_chooses_among_the_cards(simulate):
    code = """
        import os, subprocess, sys, torch
        count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        print(torch.cuda.device_count(), flush=True)
        subprocess.run(count)
        subprocess.run(count, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        os.environ["CUDA_VISIBLE_DEVICES"] = "2, 0"
        print(torch.cuda.device_count(), torch.ones(1).cuda().device)
    """
    result = simulate(code, *AS_CUDA, "--count", "3", "--report", CUDA_VISIBLE_DEVICES="")
    assert result.stdout.split() == ["3", "3", "0", "2", "cuda:0"]
    assert "on cuda:2." in result.stderr


@pytest.mark.parametrize(
    ("mode", "typed", "dtype"), [(AS_CUDA, " FP16", "float16"), ((), "torch.bfloat16", "bfloat16")]
)
def test_amp(mode, typed, dtype, simulate):
    code = "from placement import device_manager; print(device_manager.info().amp_dtype)"
    assert simulate(code, *mode, "--amp", typed).stdout == f"torch.{dtype}\n"


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("del torch.cuda._raw_device_count_nvml", "_raw_device_count_nvml"),
        ("torch.cuda.memory_allocated = lambda: 0", "counting memory went wrong"),
        ("torch.cuda.init = os.abort", "its own check crashed"),
    ],
)
def test_it_refuses_a_torch_that_has_changed(sabotage, cause, simulate, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import os, torch; {sabotage}")
    result = simulate("print('ran')", *AS_CUDA)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
def test_it_refuses_beside_a_real_gpu(tmp_path):
    from tests.cuda import stand_ins

    variables = environment(hide=False) | stand_ins.machine([stand_ins.Card()])
    variables["LD_LIBRARY_PATH"] = os.fspath(stand_ins.nvml_library().parent)
    command = [sys.executable, "-m", "placement", "simulate", *AS_CUDA, "-m", "placement"]
    refused = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert refused.returncode == 2
    assert 'CUDA_VISIBLE_DEVICES=""' in refused.stderr
    listed = subprocess.check_output(command, env=variables | {"CUDA_VISIBLE_DEVICES": ""})
    assert listed.count(b"Simulated GPU") == 2


def test_the_fixture_and_the_function_pass_nothing_to_children(sim):
    code = "import torch; print(hasattr(torch, 'sim'))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment()) == b"False\n"


def test_the_compiler_loads_after_the_default_tensor_type_has_been_set(simulate):
    code = """
        import torch
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        import torch._dynamo
    """
    assert simulate(code, *AS_CUDA).returncode == 0
