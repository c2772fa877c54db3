"""Helpers that several test files share."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from placement import PlacementWarning, to_device
from placement.testing import simulate, transfer_counts

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
STEERING_VARIABLES = re.compile(
    r"VISIBLE|RANK|WORLD_SIZE|DEVICE_ORDER|^(SLURM|OMPI|PMI|PALS|MPI|PLACEMENT|ZE|ONEAPI|TRITON)_"
)

HAS_SIMULATOR = torch.__version__ >= "2.9" and sys.platform == "linux"
needs_simulator = pytest.mark.skipif(not HAS_SIMULATOR, reason="needs Linux and torch 2.9")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or a shell")


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def start_simulator(**settings):
    if not HAS_SIMULATOR:
        pytest.skip("the simulator needs Linux and torch 2.9")
    return simulate(**settings)


def in_five_phases(thing, device, **options):
    """`to_device`, beside an object that the short paths cannot take."""
    return to_device([thing, Box()], device, **options)[0]


def numbers(*shape):
    shape = shape or (3,)
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


@contextlib.contextmanager
def warns_once(pattern):
    with pytest.warns(PlacementWarning, match=pattern) as caught:
        yield
    assert [warning.category for warning in caught].count(PlacementWarning) == 1


def transfers_during(work):
    """The result, and the counts, which only the simulator keeps."""
    if not hasattr(torch.ops.placement_sim, "transfer_counts"):
        return work(), None
    before = transfer_counts()
    result = work()
    return result, type(before)(*(b - a for a, b in zip(before, transfer_counts(), strict=True)))


def environment(*paths, hide=True, **variables):
    """For a child process, which sees no real GPU unless `hide` is false."""
    search_path = os.pathsep.join(
        map(str, (*paths, ROOT, *filter(None, [os.getenv("PYTHONPATH")])))
    )
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if hide and torch.backends.cuda.is_built() else {}
    return {**os.environ, **hidden, "PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", **variables}


def run(*arguments, paths=(), status=0, cwd=ROOT, python=sys.executable, **variables):
    """Run Python in a new process, and return what it printed."""
    result = subprocess.run(
        [python, *map(str, arguments)],
        env=environment(*paths, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)


def losses(output):
    found = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert found, output
    return found
