import sys

import pytest
import torch

from placement import (
    DeviceUnavailableError,
    PlacementError,
    PlacementWarning,
    device_manager,
    get_device,
    set_device,
    to_device,
)
from tests.fakes import stacks
from tests.fakes.host import AMAZON, GOOGLE
from tests.support import CPU, needs_simulator, numbers, run_code, start_simulator

TORCHRUN = {"LOCAL_RANK": "1", "WORLD_SIZE": "2"}
SLURM = {"SLURM_LOCALID": "2", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
OPEN_MPI = {"OMPI_COMM_WORLD_LOCAL_RANK": "3", "OMPI_COMM_WORLD_SIZE": "8"}
HYDRA = {"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
CRAY = {"PALS_LOCAL_RANKID": "3", "PALS_LOCAL_SIZE": "4"}


@pytest.fixture
def launch(monkeypatch):
    def launch(variables, count=4):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return start_simulator(count=count) if count else None

    return launch


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        (TORCHRUN, 1),
        (SLURM, 2),
        (OPEN_MPI, 3),
        (HYDRA, 1),
        (CRAY, 3),
        (SLURM | CRAY, 3),
        (CRAY | TORCHRUN, 1),
        (SLURM | TORCHRUN, 1),
        (SLURM | TORCHRUN | {"LOCAL_RANK": "0"}, 0),
        (SLURM | OPEN_MPI, 3),
        (SLURM | {"LOCAL_RANK": "0", "WORLD_SIZE": "1"}, 2),
        (SLURM | {"LOCAL_RANK": "-1"}, 2),
        ({"LOCAL_RANK": "3"}, 3),
    ],
)
def test_the_default_follows_the_local_rank(variables, index, launch):
    devices = launch(variables)
    assert get_device() == get_device("auto") == to_device(numbers()).device == devices[index]
    assert set_device() == devices[index] and torch.sim.current_device() == index


def test_a_batch_script_is_no_launch(launch):
    launch({"SLURM_LOCALID": "0", "SLURM_NTASKS": "4"})
    devices = start_simulator(memory=2**20)
    busy = torch.empty(2**17, device=devices[0])
    assert get_device("auto") != busy.device


@pytest.mark.parametrize("variables", [SLURM, OPEN_MPI, HYDRA, CRAY])
def test_a_bound_rank_takes_its_only_device(variables, launch):
    assert launch(variables, count=1) == [get_device()]


@pytest.mark.parametrize(("variables", "count"), [(TORCHRUN, 1), (SLURM, 2)])
def test_ranks_never_wrap_round(variables, count, launch):
    devices = launch(variables, count)
    with pytest.raises(DeviceUnavailableError, match=f"{next(iter(variables))}=.*sees {count}"):
        get_device()
    assert get_device(0) == devices[0]


def test_xla_gives_each_torchrun_process_one_device(launch, monkeypatch):
    stacks.xla(monkeypatch, "TPU", count=1)
    launch(TORCHRUN, count=0)
    assert get_device() == torch.device("xla:0")


def test_device_zero_on_another_rank_warns_once(launch):
    devices = launch(TORCHRUN)
    with pytest.warns(PlacementWarning, match="own device is sim:1") as caught:
        assert to_device(numbers(), 0).device == get_device(0) == devices[0]
    assert len(caught) == 1


def test_sharing_a_device_on_purpose_is_silent(launch):
    devices = launch(TORCHRUN)
    assert set_device(0) == to_device(numbers(), 0).device == devices[0]


@pytest.mark.parametrize("value", ["", "one", "1.0", "-3"])
def test_a_bad_variable_is_named(value, launch):
    launch(TORCHRUN | {"LOCAL_RANK": value})
    with pytest.raises(PlacementError, match=f"LOCAL_RANK, which is '{value}'"):
        get_device()


@pytest.mark.parametrize("variables", [TORCHRUN, SLURM, {"LOCAL_RANK": "x"}])
def test_with_no_accelerator_every_rank_gets_the_cpu_silently(variables, launch):
    launch(variables, count=0)
    assert get_device() == get_device(0) == get_device("auto") == set_device() == CPU


@needs_simulator
def test_a_child_forked_too_late_is_told_why():
    output = run_code("""
        import os, torch
        from placement import PlacementError, get_device, testing, to_device

        testing.simulate()
        parent = os.getpid()
        torch.sim._is_in_bad_fork = lambda: os.getpid() != parent
        to_device(torch.ones(1), 0)
        if not os.fork():
            try:
                to_device(torch.ones(1), 0)
            except PlacementError as error:
                print(get_device(0), error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert output.startswith("sim:0 sim cannot be used") and "'spawn'" in output


@pytest.mark.parametrize(
    ("fake", "chip"), [("tpu_xla", (GOOGLE, 0x63)), ("neuron_xla", (AMAZON, 0x7164))]
)
def test_naming_the_distributed_backend_does_not_start_xla(fake, chip, host, monkeypatch):
    getattr(stacks, fake)(monkeypatch)
    host.plug_in(*chip)
    monkeypatch.delattr(sys.modules["torch_xla"], "device_count")
    assert device_manager.distributed_backend == "xla"


def test_a_process_group_binds_an_xla_rank_to_its_device(launch, monkeypatch):
    stacks.neuron_xla(monkeypatch)
    launch(TORCHRUN, count=0)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert get_device() == torch.device("xla:0")


def test_asking_about_device_zero_is_silent(launch):
    assert launch(TORCHRUN)[0] == device_manager.info(0).device and device_manager.memory(0)


@needs_simulator
def test_a_forked_child_reads_its_own_rank():
    output = run_code("""
        import os
        from placement import get_device, testing

        testing.simulate()
        get_device(), get_device("auto")
        if not os.fork():
            os.environ.update(LOCAL_RANK="1", WORLD_SIZE="2")
            print(get_device(), get_device("auto"), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert output == "sim:1 sim:1\n"


@pytest.mark.parametrize("device_id", ["auto", None, "gpu", "sim"])
def test_a_move_agrees_with_get_device_when_the_current_device_changes(device_id, launch):
    devices = launch(TORCHRUN)
    to_device(numbers(), device_id)
    torch.accelerator.set_device_index(3)
    assert to_device(numbers(), device_id).device == get_device(device_id) == devices[3]


@needs_simulator
@pytest.mark.parametrize("cores_seen_before", [1, 2])
def test_a_native_neuron_rank_has_only_its_own_device(cores_seen_before):
    code = f"""
        import pytest, torch
        from placement import DeviceUnavailableError, device_manager
        from placement import get_device, set_device, to_device
        from tests.fakes import stacks

        stacks.neuron(patch := pytest.MonkeyPatch())
        patch.setattr(torch.neuron, "device_count", lambda: {cores_seen_before})
        to_device([], 0)
        stacks.neuron_process_group(patch, local_rank=1, local_world_size=2)
        x = torch.ones(1)
        print(*{{get_device(), get_device("auto"), to_device(x, 0).device, set_device(0)}})
        with pytest.raises(DeviceUnavailableError, match="only neuron:1"):
            get_device("neuron:0")
        patch.setenv("LOCAL_RANK", "0")
        device_manager.refresh()
        with pytest.raises(DeviceUnavailableError, match="only neuron:0"):
            get_device(1)
    """
    assert run_code(code, **TORCHRUN) == "neuron:1\n"
