"""What each of two ranks does. `test_nccl.py` starts them once, and reads what they found."""

import copy
import faulthandler
import json
import os
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor import rand as distributed_rand

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def cuda(*values):
    return torch.tensor(values, device="cuda")


@check
def reductions(rank):
    expected = {"SUM": 6, "AVG": 3, "MAX": 4, "MIN": 2, "PRODUCT": 8}
    for name, value in expected.items():
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            dist.all_reduce(x := cuda(2 + 2 * rank).to(dtype), getattr(dist.ReduceOp, name))
            assert x.item() == value, (name, dtype)


@check
def a_sum_with_a_factor(rank):
    dist.all_reduce(x := cuda(1.0 + rank), dist._make_nccl_premul_sum(0.5))  # noqa: SLF001
    assert x.item() == 1.5


@check
def a_reduction_leaves_the_other_ranks_alone(rank):
    dist.reduce(x := cuda(1.0 + rank, 1.0), dst=1)
    assert x.tolist() == [[1, 1], [3, 2]][rank]


@check
def gathering(rank):
    dist.all_gather_into_tensor(whole := torch.empty(1, 4, device="cuda"), cuda(rank, 5.0))
    assert whole.tolist() == [[0, 5, 1, 5]]
    dist.all_gather(parts := [cuda(0), cuda(0, 0)], cuda(*[7] * (rank + 1)))
    assert [part.tolist() for part in parts] == [[7], [7, 7]]
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    dist.gather(cuda(rank), parts := [cuda(9), cuda(9)] if rank == 0 else None)
    assert rank or torch.cat(parts).tolist() == [0, 1]


@check
def scattering(rank):
    dist.scatter(x := cuda(0), [cuda(3), cuda(4)] if rank == 0 else None)
    assert x.item() == 3 + rank
    dist.reduce_scatter_tensor(x, cuda(1, 2))
    assert x.item() == 2 + 2 * rank
    dist.all_to_all(parts := [cuda(0), cuda(0)], [cuda(rank), cuda(10 + rank)])
    assert torch.cat(parts).tolist() == [10 * rank, 10 * rank + 1]
    dist.broadcast(x, 1)
    assert x.item() == 4


@check
def a_future_has_the_devices_tensors(rank):
    work = dist.all_reduce(cuda(1.0), async_op=True)
    assert work.get_future().wait()[0].equal(cuda(2.0))


@check
def both_send_before_they_receive(rank):
    steps = [(dist.isend, cuda(rank)), (dist.irecv, received := cuda(9))]
    for work in dist.batch_isend_irecv([dist.P2POp(*step, 1 - rank) for step in steps]):
        while not work.is_completed():
            time.sleep(0.01)
        work.wait()
    assert received.item() == 1 - rank


@check
def a_cpu_tensor_is_refused(rank):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


@check
def two_ranks_on_one_card_are_refused(rank):
    group = dist.new_group()
    group.bound_device_id = None
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"), group=group)


@check
def another_card_and_a_bitwise_reduction_are_refused(rank):
    with pytest.raises(ValueError, match="Tensor found on device"):
        dist.all_reduce(torch.ones(1, device=f"cuda:{1 - rank}"))
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(cuda(1), dist.ReduceOp.BAND)


@check
def subgroups_connect_in_any_order(rank):
    groups = [dist.split_group(split_ranks=[[0, 1]]) for _ in range(3)]
    time.sleep(0.2 * rank)
    for group in reversed(groups):
        dist.all_reduce(x := cuda(1), group=group)
        assert x.item() == 2


@check
def narrow_floats(rank):
    dist.all_reduce(x := cuda(40000.0).half(), dist.ReduceOp.AVG)
    assert x.item() == 40000
    dist.broadcast(x := cuda(2.0 + rank).to(torch.float8_e4m3fn), 1)
    assert x.float().item() == 3


@check
def gloo_takes_both_kinds_of_tensor(rank):
    group = dist.new_group(backend="gloo")
    for x in (cuda(1), torch.tensor([1])):
        dist.all_reduce(x, group=group)
        assert x.item() == 2


def assert_trains_as_one_process(rank, spread, *, norm=nn.LayerNorm, tolerance=1e-5):
    """Each rank takes half of every batch."""

    def outputs_after_training(model, batches, probe):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).sin().mean().backward()
            optimizer.step()
        return model.eval()(probe).detach().cpu()

    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(6, 7), norm(7), nn.Tanh(), nn.Linear(7, 3))
    batches, model = torch.randn(4, 8, 6), spread(copy.deepcopy(alone).cuda())
    found = outputs_after_training(model, batches.chunk(2, 1)[rank].cuda(), batches[0].cuda())
    expected = outputs_after_training(alone, batches, batches[0])
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@check
def ddp(rank):
    assert_trains_as_one_process(rank, nn.parallel.DistributedDataParallel)


@check
def ddp_with_batch_norm(rank):
    def spread(model):
        return nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))

    assert_trains_as_one_process(rank, spread, norm=nn.BatchNorm1d)


@check
def ddp_with_hooks_that_compress(rank):
    def spread_with(state, hook):
        def spread(model):
            model = nn.parallel.DistributedDataParallel(model)
            model.register_comm_hook(state, hook)
            return model

        return spread

    low_rank = powerSGD_hook.PowerSGDState(None, 3, 2, min_compression_rate=0.5)
    for pair in ((None, default_hooks.fp16_compress_hook), (low_rank, powerSGD_hook.powerSGD_hook)):
        assert_trains_as_one_process(rank, spread_with(*pair), tolerance=0.05)


@check
def fsdp2(rank):
    def spread(model):
        for part in (model[0], model[3], model):
            fully_shard(part)
        return model

    assert_trains_as_one_process(rank, spread)


@check
def fsdp1(rank):
    assert_trains_as_one_process(rank, FullyShardedDataParallel)


@check
def dtensor(rank):
    mesh, whole = init_device_mesh("cuda", (2,)), torch.arange(12.0).reshape(3, 4).cuda()
    sharded = distribute_tensor(whole, mesh, [Shard(1)])
    assert (sharded @ sharded.T).full_tensor().equal(whole @ whole.T)
    assert sharded.redistribute(mesh, [Shard(0)]).full_tensor().equal(whole)
    for placement, ranks_agree in ((Shard(0), False), (Replicate(), True)):
        drawn = distributed_rand(8, device_mesh=mesh, placements=[placement]).to_local()
        dist.all_gather(both := [torch.empty_like(drawn) for _ in range(2)], drawn)
        assert torch.equal(*both) == ranks_agree


if __name__ == "__main__":
    faulthandler.dump_traceback_later(180, exit=True)  # a hang shows where it is
    rank, failures = int(os.environ["LOCAL_RANK"]), {}
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    for name, function in CHECKS.items():
        try:
            function(rank)
            failures[name] = None
        except BaseException:
            failures[name] = traceback.format_exc()
        dist.barrier()
    Path(sys.argv[1], str(rank)).write_text(json.dumps(failures))
    dist.destroy_process_group()
