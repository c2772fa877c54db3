"""The `placement` command with no subcommand."""

import json
import subprocess
import sys

from placement import __version__, _cli
from tests.cuda.stand_ins import Card
from tests.fakes import stacks
from tests.support import environment, needs_simulator, run


def test_a_closed_pipe_is_no_error():
    command = [sys.executable, "-m", "placement", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as job:
        job.stdout.close()
        assert b"BrokenPipe" not in job.stderr.read()


def test_the_table_and_its_json(monkeypatch, capsys):
    stacks.cuda(monkeypatch, [Card(free=2**30)])
    assert _cli.main([]) == 0
    _, card, cpu = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert card == "0 cuda:0 NVIDIA NVIDIA A100-SXM4-80GB 1.0 GiB free of 80.0 GiB default"
    assert cpu.startswith("-1 cpu")

    assert _cli.main(["--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    card, cpu = listing.pop("devices")
    assert listing == {"backend": "cuda", "default": "cuda:0"}
    assert (card["arch"], card["amp_dtype"], card["dlpack_device"]) == ("sm_80", "bfloat16", [2, 0])
    assert (card["vendor"], card["free_memory"], card["default"]) == ("NVIDIA", 2**30, True)
    assert cpu["kind"] == "cpu" and list(cpu) == [
        *("id", "device", "index", "name", "vendor", "backend", "kind", "arch", "runtime_version"),
        *("total_memory", "integrated", "compute_units", "warp_size", "max_threads_per_block"),
        *("max_block_dims", "max_grid_dims", "shared_memory_per_block", "shared_memory_banks"),
        *("kernel_backends", "dlpack_device", "amp_dtype", "free_memory", "default"),
    ]


def test_help_version_and_a_missing_backend(monkeypatch, capsys):
    assert "doctor" in run("-m", "placement", "--help")
    assert run("-m", "placement", "--version") == f"placement {__version__}\n"
    monkeypatch.setenv("PLACEMENT_BACKEND", "musa")
    assert _cli.main([]) == 1 and "placement doctor" in capsys.readouterr().err
    assert _cli.main(["--json"]) == 1
    monkeypatch.setenv("PLACEMENT_BACKEND", "cpu")
    assert "default" in run("-m", "placement")


@needs_simulator
def test_the_json_of_the_simulator():
    listing = json.loads(run("-m", "placement", "--json", PLACEMENT_BACKEND="sim"))
    devices = listing["devices"]
    assert (listing["backend"], listing["default"]) == ("sim", "sim:0")
    assert list(devices[0]) == list(devices[1]) == list(devices[2])
    assert [(d["id"], d["device"], d["index"], d["kind"], d["default"]) for d in devices] == [
        (0, "sim:0", 0, "accelerator", True),
        (1, "sim:1", 1, "accelerator", False),
        (-1, "cpu", None, "cpu", False),
    ]
    assert [device["dlpack_device"] for device in devices] == [[12, 0], [12, 1], [1, 0]]
    assert (devices[0]["vendor"], devices[0]["kernel_backends"]) == ("Unknown", ["torch"])
    assert devices[0]["free_memory"] == devices[0]["total_memory"] == 2**34
    assert devices[0]["warp_size"] is None


def test_the_json_has_no_default_if_a_launcher_names_none(sim, capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "5")
    assert _cli.main(["--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert listing["default"] is None
    assert [device["default"] for device in listing["devices"]] == [False] * 3
