"""A model that accelerate or FSDP has spread over devices is refused, if it would have to move."""

import pytest
import torch
from torch import nn

from placement import PlacementError, device_of, to_device
from tests.support import CPU


@pytest.fixture
def dispatched(sim):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return pytest.importorskip("accelerate").dispatch_model(model, {"0": sim[0], "1": sim[1]})


@pytest.fixture
def offloaded(sim):
    return pytest.importorskip("accelerate").cpu_offload(nn.Sequential(nn.Linear(2, 2)), sim[0])


@pytest.fixture
def sharded(sim, tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        yield fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("how", ["dispatched", "offloaded", "sharded"])
def test_it_is_refused_with_nothing_moved_unless_it_is_skipped(how, sim, request):
    spread = request.getfixturevalue(how)
    parts = {"head": nn.Linear(1, 1), "body": spread}
    before = [parameter.device for parameter in spread.parameters()]
    with pytest.raises(PlacementError, match=r'batch\["body"\] is spread over devices'):
        to_device(parts, sim[1])
    assert device_of(parts["head"]) == CPU
    to_device(parts, sim[1], skip_keys="body")
    assert device_of(parts["head"]) == sim[1]
    assert [parameter.device for parameter in spread.parameters()] == before


def test_it_cannot_go_to_the_cpu_either(dispatched, sim):
    with pytest.raises(PlacementError, match="spread over devices"):
        to_device([dispatched], CPU)
    assert [device_of(layer) for layer in dispatched] == sim


def test_a_sharded_child_is_named(sharded, sim):
    with pytest.raises(PlacementError, match=r"model\.0 is spread"):
        to_device(nn.Sequential(sharded), sim[1])


def test_one_that_need_not_move_is_not_refused(sharded):
    assert to_device(sharded, CPU) is sharded
