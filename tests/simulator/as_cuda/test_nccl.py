import json
import socket

import pytest

from tests.simulator.as_cuda import MARKS
from tests.support import run

pytestmark = MARKS
ranks = pytest.importorskip("tests.simulator.as_cuda.ranks", exc_type=ImportError)  # an old torch


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--nproc-per-node", 2, *address
    run(*launch, "-m", ranks.__name__, folder, hide=False, GLOO_SOCKET_IFNAME="lo")
    return [json.loads((folder / rank).read_text()) for rank in "01"]


@pytest.mark.parametrize("check", ranks.CHECKS)
def test_on_two_ranks(check, failures):
    assert [each[check] for each in failures] == [None, None]
