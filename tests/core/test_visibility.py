"""The grammar of CUDA_VISIBLE_DEVICES."""

import pytest
import torch

from placement._core.visibility import visible_indices


@pytest.mark.parametrize(
    "value", ["1", " 2, 0 ", "", "-1", "0,9,1", "1,1", "1,", "1gpu,0", "0,x,1"]
)
def test_indices_are_read_as_torch_reads_them(value, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    expected = torch.cuda._parse_visible_devices()  # noqa: SLF001
    assert visible_indices(value, 3) == (expected[:1] if "9" in value else expected)


@pytest.mark.parametrize(
    ("value", "indices"),
    [(None, [0, 1]), ("GPU-ac,GPU-ab", [1, 0]), ("GPU-a", []), ("GPU-ab,0", [])],
)
def test_a_uuid_may_be_cut_short_while_it_names_one_device(value, indices):
    assert visible_indices(value, 2, ["GPU-ab1", "GPU-ac2"]) == indices
