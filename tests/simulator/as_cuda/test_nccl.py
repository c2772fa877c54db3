import json

import pytest

from tests.simulator.as_cuda import MARKS, on_two_ranks

pytestmark = MARKS
ranks = pytest.importorskip("tests.simulator.as_cuda.ranks", exc_type=ImportError)  # an old torch


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_two_ranks(ranks, folder)
    return [json.loads((folder / rank).read_text()) for rank in "01"]


@pytest.mark.parametrize("check", ranks.CHECKS)
def test_on_two_ranks(check, failures):
    assert [each[check] for each in failures] == [None, None]
