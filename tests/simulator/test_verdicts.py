"""Under its own name too, the simulator raises and waits where CUDA does."""

import pytest

from tests.cuda import lines
from tests.support import transfers_during

# `sim` has the CPU's strides and kind of generator, and torch's DLPack knows no such device.
# Nor can it tell `where`'s number from one that is assigned to an element.
ONLY_AS_CUDA = ("attend(", "channels_last", "_state(", "from_dlpack(x)", "x.half(), -1e9")
ROWS = [row for row in lines.ROWS if not any(word in row[1] for word in ONLY_AS_CUDA)]
# For any device but CUDA, Python's numbers are made there and not copied. And the table has the
# debug mode's verdict, which sees only the waits for a stream.
WAIT_OTHERWISE = {
    "x[ids] = 1.0",
    "x[0] = 1.0",
    "x.half()[0] = -1e9",
    "torch.accelerator.synchronize()",
    "torch.accelerator.current_stream().record_event().synchronize()",
}


@pytest.mark.parametrize(("verdict", "line"), ROWS, ids=[row[1] for row in ROWS])
def test_a_line(verdict, line, sim):
    setting_up = transfers_during(lambda: lines.names_for("sim"))[1].waits
    (found, _), counts = transfers_during(lambda: lines.verdict_on(line, "sim"))
    if found == "passes" and (counts.waits > setting_up) != (line in WAIT_OTHERWISE):
        found = "waits"
    assert found == verdict
