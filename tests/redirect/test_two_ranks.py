"""Distributed tensors draw as on CUDA, on each torch, though its ways differ between versions."""

import ast
from pathlib import Path

from tests.project import RUN


def test_shards_draw_apart_and_replicas_alike(project):
    ranks = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    program = Path(__file__).parent / "programs" / "shard_draws.py"
    result = project.python(*RUN, *ranks, "--nproc-per-node", 2, program, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    assert ast.literal_eval(result.stdout) == {
        "is_cuda": True,
        "shards": [False] * 3,
        "replicas": [True] * 3,
        "repeats": True,
    }
