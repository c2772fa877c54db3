"""Two ranks get CUDA's results on each torch, though gloo and DTensor differ by version."""

import ast
from pathlib import Path

import pytest

from tests.project import RUN
from tests.support import needs_simulator

AS_CUDA = ("-m", "placement", "simulate", "--as", "cuda")
RANKS = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
SIMULATED = [needs_simulator, pytest.mark.slow]


def printed(project, kind, name, *arguments):
    words = (*RANKS, "--nproc-per-node", 2, Path(__file__).parent / "programs" / name)
    command = AS_CUDA if kind == "cuda" else RUN
    result = project.python(*command, *words, *arguments, backend=kind, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    return [line for line in result.stdout.splitlines() if not line.startswith("[Gloo]")]


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=SIMULATED)])
def test_shards_draw_apart_and_replicas_alike(project, kind):
    assert ast.literal_eval(printed(project, kind, "shard_draws.py")[-1]) == {
        "is_cuda": True,
        "shards": [False] * 3,
        "replicas": [True] * 3,
        "repeats": True,
    }


@pytest.mark.parametrize(
    "kind", ["cpu", *(pytest.param(x, marks=SIMULATED) for x in ("sim", "cuda"))]
)
def test_collectives_give_nccls_results(project, kind):
    assert printed(project, kind, "like_nccl.py", "nccl")[-2:] == ["11 passed"] * 2


def test_the_devices_tensors_get_them_in_a_gloo_group_too_as_a_mesh_needs(project):
    assert printed(project, "cpu", "like_nccl.py", "gloo")[-2:] == ["11 passed"] * 2
