"""Two real packages that cannot work here. Run by `make test-broken-packages`."""

import pytest

from tests.support import ROOT, losses, run

pytestmark = pytest.mark.stack
PACKAGES = [ROOT / ".envs/broken"]


def test_the_program_runs_on_the_cpu():
    assert (PACKAGES[0] / "intel_extension_for_pytorch").is_dir()
    output = run("examples/train.py", "--steps", 2, paths=PACKAGES)
    assert output.startswith("device cpu") and len(losses(output)) == 2


def test_the_doctor_names_each():
    report = run("-m", "placement", "doctor", paths=PACKAGES, status=1)
    assert "xpu     broken  intel-extension-for-pytorch 2.8.0 does not match torch" in report
    assert "neuron  broken  the installed torch-neuronx is the stub" in report
