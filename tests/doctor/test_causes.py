"""Why a job is on the CPU, as the library's warning and the doctor tell it, on made-up machines."""

import pytest
import torch

from placement import (
    PlacementWarning,
    _cli,
    device_manager,
    get_device,
    set_device,
    to_device,
)
from placement._doctor import doctor
from tests.cuda.stand_ins import DRIVER_NOT_LOADED
from tests.fakes import stacks
from tests.fakes.host import AMAZON, AMD, INTEL, MOORE_THREADS, NVIDIA
from tests.support import CPU, run, warns_once

STUB = 'raise ImportError("WRONG PACKAGE. Please install the package from Neuron Repository")'
NO_DRIVER = f"stacks.cuda(patch, [], error={DRIVER_NOT_LOADED})"


def nvidia(driver="nvidia", files=("/dev/nvidiactl",)):
    def build(host):
        host.plug_in(NVIDIA, driver=driver)
        for file in files:
            host.touch(file)

    return build


def with_package(chip, *package, **metadata):
    return lambda host: (host.plug_in(*chip), host.install(*package, **metadata))


# hardware, torch's build, environment, the cause, the remedy
FAULTS = {
    "CPU wheel": (nvidia(), "", {}, "1 NVIDIA device, but torch", "Install a CUDA build"),
    "CUDA wheel on AMD": (
        lambda h: h.plug_in(AMD),
        NO_DRIVER,
        {},
        "is a CUDA build",
        "a ROCm build",
    ),
    "ROCm wheel on NVIDIA": (
        nvidia(),
        "stacks.rocm(patch, free=())",
        {},
        "is a ROCm build",
        "a CUDA build",
    ),
    "no driver": (
        nvidia("nouveau", ()),
        NO_DRIVER,
        {},
        "driver is missing (nouveau",
        "Install NVIDIA's driver",
    ),
    "old driver": (
        nvidia(),
        "stacks.cuda(patch, driver=11040); patch.setattr(torch.cuda, 'is_available', bool)",
        {},
        "runs CUDA up to 11.4",
        "Update the driver",
    ),
    "container": (
        nvidia(files=["/.dockerenv"]),
        NO_DRIVER,
        {},
        "container was started without",
        "--gpus all",
    ),
    "malformed": (
        nvidia(),
        "stacks.cuda(patch, [])",
        {"CUDA_VISIBLE_DEVICES": "0;1"},
        "'0;1' is malformed",
        "with commas",
    ),
    "beyond the count": (
        nvidia(),
        "stacks.cuda(patch, [])",
        {"CUDA_VISIBLE_DEVICES": "4"},
        "'4' selects none",
        "Unset",
    ),
    "Jetson": (
        lambda h: h.touch("/etc/nv_tegra_release"),
        "",
        {},
        "a device from NVIDIA",
        "a CUDA build",
    ),
    "Neuron stub": (
        with_package((AMAZON, 0x7264), "torch_neuronx", STUB),
        "",
        {},
        "is the stub",
        "Uninstall it",
    ),
    "mismatched package": (
        with_package(
            (MOORE_THREADS,), "torch_musa", "raise OSError('undefined symbol')", version="1.1.0"
        ),
        "",
        {},
        "torch_musa 1.1.0 does not match torch",
        "releases",
    ),
}


def run_doctor(host, build="", *, status, **variables):
    """Each of the doctor's children finds the made-up machine through `sitecustomize`."""
    (host.site / "sitecustomize.py").write_text(f"""
import pathlib, sys
if sys.argv[0] == "-c":
    def pretend():
        import pytest, torch
        from placement._core import machine
        from tests.fakes import stacks
        from tests.cuda.stand_ins import Card
        machine.ROOT, patch = pathlib.Path({str(host.root)!r}), pytest.MonkeyPatch()
        stacks.cpu_only(patch)
        {build}
    if {not variables.pop("without_torch", False)}:
        pretend()
""")
    return run(
        "-m", "placement", "doctor", paths=[host.site], status=status, hide=False, **variables
    )


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_the_warning_and_the_doctor_give_the_same_cause_and_remedy(name, host, monkeypatch):
    hardware, build, variables, cause, remedy = FAULTS[name]
    hardware(host)
    report = run_doctor(host, build, status=1, **variables)

    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.syspath_prepend(host.site)
    exec(build, {"stacks": stacks, "patch": monkeypatch, "torch": torch})
    assert get_device("cpu") == CPU
    with pytest.warns(PlacementWarning) as caught:
        assert get_device(0) == get_device() == to_device(torch.ones(1)).device == CPU
    (warning,) = caught
    for text in (report, str(warning.message)):
        assert cause in text and remedy in text


def test_ordinary_chips_earn_no_warning(host):
    host.plug_in(INTEL, 0xA780, driver="i915", address="0000:00:02.0")
    host.plug_in(AMD, 0x164E, driver="amdgpu")
    host.plug_in(AMAZON, 0xEC20, device_class=0x020000)
    host.plug_in(NVIDIA, 0x22BA, device_class=0x040300)
    assert get_device() == CPU
    report = run_doctor(host, status=0)
    assert "cpu     in use" in report and report.endswith("No faults found.\n")


def test_hiding_the_card_is_silent_and_no_fault(host, monkeypatch):
    nvidia()(host)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    stacks.cuda(monkeypatch, [])
    assert get_device() == CPU
    report = run_doctor(host, "stacks.cuda(patch, [])", status=0)
    assert "cuda    hidden  CUDA_VISIBLE_DEVICES='' hides every device" in report


def test_a_broken_package_without_its_hardware_is_silent_but_a_fault(host, monkeypatch):
    secret = "raise OSError('/home/ada/lib/libmusa.so is not for ada\\x1b[2J')"
    host.install("torch_musa", secret, version=torch.__version__)
    monkeypatch.syspath_prepend(host.site)
    assert get_device() == CPU
    report = run_doctor(host, status=1, HOME="/home/ada", LOGNAME="ada", API_TOKEN="hunter2")
    assert "musa    broken  OSError: ~/lib/libmusa.so is not for <user>\\x1b[2J" in report
    assert "ada" not in report and "hunter2" not in report


def test_a_wheel_with_no_kernels_for_the_card(host):
    nvidia()(host)
    report = run_doctor(
        host, "stacks.cuda(patch, [Card('RTX 5090', capability=(12, 0))])", status=1
    )
    assert "has no kernels for RTX 5090 (sm_120); it was built for sm_80, sm_90" in report


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch loads plug-ins from 2.5")
def test_a_plugin_that_breaks_import_torch(host):
    entry = "[torch.backends]\nacme = torch_acme:load"
    host.install("torch_acme", "raise OSError('libacme.so is missing')", entry_points=entry)
    report = run_doctor(host, status=1, without_torch=True)
    assert "a plug-in (torch_acme:load): OSError: libacme.so is missing" in report
    assert "cpu     in use" in report


def test_a_probe_that_crashes_or_hangs_is_reported(host, monkeypatch, capsys):
    host.install("torch_musa", "import os; print('bad firmware', flush=True); os._exit(127)")
    host.install("torch_npu", "import time; time.sleep(600)")
    monkeypatch.syspath_prepend(host.site)
    run_child = doctor.subprocess.run
    started = []

    def impatient(command, **options):
        started.append(command[-2])
        return run_child(command, **options | ({"timeout": 8} if command[-2] == "npu" else {}))

    monkeypatch.setattr(doctor.subprocess, "run", impatient)
    assert _cli.main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert (
        "exit status 127. bad firmware" in report
        and "npu     broken  its probe failed: it hung" in report
    )
    assert started[:3] == ["survey", "musa", "npu"] and "neuron" not in started


def test_a_probe_may_leave_a_process_that_has_its_log_open(host):
    daemon = "import subprocess, sys; subprocess.Popen([sys.executable, '-S', '-c', CODE])"
    waiting = (
        f"import os, time\nwhile not os.path.exists({str(host.root / 'over')!r}): time.sleep(0.1)"
    )
    host.install("torch_musa", daemon.replace("CODE", repr(waiting)))
    try:
        assert "musa    broken" in run_doctor(host, status=1, without_torch=True)
    finally:
        host.touch("over")


def test_the_doctor_computes_on_each_device_and_minds_the_required_backend(host, sim):
    report = run_doctor(host, status=0, PLACEMENT_BACKEND="sim")
    assert "sim     in use  sim:0 (Simulated) computes" in report and "sim:1 (Simulated)" in report
    report = run_doctor(host, status=1, PLACEMENT_BACKEND="musa")
    assert "requires 'musa'" in report and "1 fault found." in report


@pytest.mark.parametrize(("failure", "named"), [("missing", "133259"), ("blind", "186516")])
@pytest.mark.slow
def test_a_count_that_fails_on_rocm_does_not_mean_the_cpu(failure, named, host, monkeypatch):
    stacks.rocm_that_cannot_count(monkeypatch, failure)
    assert get_device(1) == torch.device("cuda:1")
    assert device_manager.info(1).arch == "gfx942"
    # The doctor's computation fails, since the fake holds no tensors.
    assert named in run_doctor(host, f"stacks.rocm_that_cannot_count(patch, {failure!r})", status=1)


@pytest.mark.parametrize("use", [set_device, lambda: to_device([])])
def test_an_integrated_chip_without_kernels_earns_a_warning(use, monkeypatch):
    stacks.rocm(monkeypatch, "AMD Radeon Graphics", "gfx1036", integrated={0})
    with warns_once("cuda:0 is an integrated chip.*no kernels.*gfx1036.*HIP_VISIBLE_DEVICES"):
        use()
        use()


@pytest.mark.parametrize(
    ("rocr", "hip", "blamed"), [("0,1", "5", "HIP"), ("1", "1", "HIP"), ("7", "0", "ROCR")]
)
def test_of_two_visibility_variables_the_wrong_one_is_blamed(rocr, hip, blamed, host, monkeypatch):
    for _ in range(2):
        host.plug_in(AMD, driver="amdgpu")
    host.touch("/dev/kfd")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", rocr)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", hip)
    stacks.rocm(monkeypatch, free=())
    with warns_once(f"Unset {blamed}_VISIBLE_DEVICES"):
        get_device()


def test_requiring_the_cpu_is_no_fault(host):
    assert "No faults found." in run_doctor(host, status=0, PLACEMENT_BACKEND="cpu")
