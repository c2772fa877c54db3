"""On two ranks, a framework trains just the same with `prefetch` as without, through a resume."""

import pytest
import torch

from tests.simulator.as_cuda import MARKS, frameworks, on_two_ranks

pytestmark = MARKS


@pytest.mark.parametrize("package", frameworks.RUNS)
def test_the_batches_metrics_and_weights_are_the_same(package, tmp_path):
    pytest.importorskip(package)
    on_two_ranks(frameworks, package, tmp_path)
    ranks = [torch.load(tmp_path / rank) for rank in "01"]
    for name in frameworks.RUNS[package]:
        for rank, (plain, ours) in enumerate(each[name] for each in ranks):
            assert ours == plain, name
            assert {device for device, _ in ours[0]} == {f"cuda:{rank}"}, name
        first, second = (each[name][1][0][0][1] for each in ranks)
        assert set(first).isdisjoint(second), name
