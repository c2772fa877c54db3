"""The package as users get it, away from the checkout. Run by `make test-install`."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch

from tests.support import ROOT, losses

pytestmark = pytest.mark.stack


def call(*command, cwd, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The built packages, a copy of the examples, and an environment that has only torch."""
    folder = tmp_path_factory.mktemp("install")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    shutil.copytree(ROOT / "examples", folder / "examples")
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    call("env/bin/pip", "install", f"torch=={torch.__version__.partition('+')[0]}", cwd=folder)
    yield folder
    shutil.rmtree(folder)


def test_both_archives_carry_types_and_the_simulators_sources(folder):
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        in_wheel = wheel.namelist()
        metadata = wheel.read(next(n for n in in_wheel if n.endswith("METADATA"))).decode()
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        in_sdist = [name.partition("/")[2] for name in sdist.getnames()]
    sources = (ROOT / "placement/_simulator/csrc").iterdir()
    needed = {"placement/py.typed", *(str(path.relative_to(ROOT)) for path in sources)}
    assert needed <= set(in_wheel) and needed <= set(in_sdist)
    assert all(f"Provides-Extra: {extra}" in metadata for extra in ("musa", "neuron", "intel"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_and_the_command_line(source, folder):
    (torch_record,) = folder.glob("env/lib/*/site-packages/torch-*.dist-info/RECORD")
    installed_at = torch_record.stat().st_mtime_ns
    package = next(folder.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    call("env/bin/pip", "uninstall", "--yes", "torch-placement", cwd=folder)
    call("env/bin/pip", "install", package, cwd=folder)
    assert torch_record.stat().st_mtime_ns == installed_at

    for backend in ("cpu", "sim"):
        options = {"cwd": folder, "PLACEMENT_BACKEND": backend, "XDG_CACHE_HOME": str(folder)}
        output = call("env/bin/python", "examples/train.py", "--steps", "5", **options)
        assert f"backend {backend}" in output and losses(output)[-1] < losses(output)[0]
        assert json.loads(call("env/bin/placement", "--json", **options))["backend"] == backend
        assert "No faults found" in call("env/bin/placement", "doctor", **options)


def test_the_example_plugin(folder):
    plugin = folder / "examples/vendor_plugin"
    assert len((plugin / "placement_acme.py").read_text().splitlines()) < 40
    call("env/bin/pip", "install", next(folder.glob("*.whl")), plugin, cwd=folder)
    assert "acme    absent  torch_acme is not" in call("env/bin/placement", "doctor", cwd=folder)

    (folder / "torch_acme.py").write_text(
        "from placement._simulator.install import install\ninstall('acme')\n"
    )
    output = call(
        "env/bin/python", "examples/train.py", "--steps", "2", cwd=folder, PYTHONPATH=str(folder)
    )
    call("env/bin/pip", "uninstall", "--yes", "placement-acme", cwd=folder)
    assert "device acme:0" in output and "backend acme" in output


@pytest.mark.parametrize("is_editable", [False, True])
def test_a_child_that_ignores_the_path_stays_in_the_job(is_editable, folder):
    package = ["-e", ROOT] if is_editable else [next(folder.glob("*.whl"))]
    call("env/bin/pip", "uninstall", "--yes", "torch-placement", cwd=folder)
    call("env/bin/pip", "install", *package, cwd=folder)
    child = "env/bin/python", "-I", "-c"
    ask = "import torch; print(torch.cuda.is_available())"
    assert call("env/bin/placement", "run", *child, ask, cwd=folder) == "True\n"
    assert call(*child, "import sys; print('placement' in sys.modules)", cwd=folder) == "False\n"
