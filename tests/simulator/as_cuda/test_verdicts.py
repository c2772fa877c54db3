import pytest

from tests.cuda import lines
from tests.simulator.as_cuda import MARKS

pytestmark = MARKS


@pytest.mark.parametrize(("verdict", "line"), lines.ROWS, ids=[row[1] for row in lines.ROWS])
def test_a_line(verdict, line):
    assert lines.verdict_on(line, "cuda")[0] == verdict
