"""Two ranks check NCCL's results, in the collectives and handles where gloo's differ."""

import copy
import faulthandler
import os
import sys
import time
from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp, batch_isend_irecv
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh


def cuda(*values):
    return torch.tensor(values, device="cuda")


def check_each_reduction():
    expected = {"SUM": 6, "AVG": 3, "MAX": 4, "MIN": 2, "PRODUCT": 8}
    cases = [(getattr(ReduceOp, name), value) for name, value in expected.items()]
    for how, value in cases:
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            mine = cuda(2 + 2 * rank).to(dtype)
            both = mine.repeat(2)
            dist.all_reduce(everywhere := mine.clone(), how)
            dist.reduce(at_the_root := mine.clone(), 1, how)
            dist.reduce_scatter_tensor(part := mine * 0, both, how)
            dist.reduce_scatter(listed := mine * 0, [mine, mine], how)
            found = torch.cat([everywhere, part, listed, at_the_root, both]).tolist()
            kept = mine.item()
            assert found == [value] * 3 + [value if rank else kept, kept, kept], (how, dtype, found)


def check_functional_reductions():
    for how, value in {"sum": 6, "avg": 3, "max": 4}.items():
        mine = cuda(2.0, 2.0) * (1 + rank)
        assert functional.all_reduce(mine, how, dist.group.WORLD).tolist() == [value] * 2
        assert functional.reduce_scatter_tensor(mine, how, 0, dist.group.WORLD).item() == value


def check_an_average_on_the_host():
    if sys.argv[1] == "gloo":
        dist.reduce_scatter_tensor(part := torch.zeros(1), torch.ones(2), ReduceOp.AVG)
        assert part.item() == 1


def check_scaled_and_boolean_sums():
    dist.all_reduce(x := cuda(40000.0).half(), ReduceOp.AVG)
    dist.all_reduce(y := cuda(1.0 + rank), dist._make_nccl_premul_sum(0.5))  # noqa: SLF001
    dist.all_reduce(z := cuda(True))
    assert (x.item(), y.item(), z.view(torch.uint8).item()) == (40000, 1.5, 1)


def check_uneven_sizes_and_float8():
    dist.all_gather(parts := [cuda(0), cuda(0, 0)], cuda(*[7] * (rank + 1)))
    assert [part.tolist() for part in parts] == [[7], [7, 7]]
    dist.all_to_all(parts := [cuda(0), cuda(0)], [cuda(rank), cuda(10 + rank)])
    assert torch.cat(parts).tolist() == [10 * rank, 10 * rank + 1]
    dist.all_gather_into_tensor(whole := torch.empty(1, 4, device="cuda"), cuda(rank, 5.0))
    assert whole.tolist() == [[0, 5, 1, 5]]
    dist.broadcast(x := cuda(2.0 + rank).to(torch.float8_e4m3fn), 1)
    assert x.float().item() == 3


def check_polling_and_waiting_twice():
    steps = [(dist.isend, cuda(rank)), (dist.irecv, received := cuda(9))]
    works = dist.batch_isend_irecv([dist.P2POp(*step, 1 - rank) for step in steps])
    works.append(dist.reduce_scatter_tensor(part := cuda(0), cuda(1, 1), async_op=True))
    while not all(each.is_completed() for each in works):
        time.sleep(0.01)
    works += dist.batch_isend_irecv([dist.P2POp(*step, 1 - rank) for step in steps])
    for work in works * 2:
        work.wait()
    assert (received.item(), part.item()) == (1 - rank, 2)


def check_one_handle_stands_for_a_batch_and_a_send_needs_none():
    time.sleep(0.2 * rank)
    steps = [(dist.irecv, received := cuda(9)), (dist.isend, cuda(rank))]
    batch_isend_irecv([dist.P2POp(*step, 1 - rank) for step in steps]).pop().wait()
    assert received.item() == 1 - rank
    time.sleep(0.2 * rank)
    dist.recv(received, 0) if rank else dist.isend(received, 1)
    assert received.item() == 1


def check_a_future_keeps_the_dtype():
    for dtype in (torch.int8, torch.bool, torch.float8_e4m3fn):
        work = dist.broadcast(cuda(1.0).to(dtype), 0, async_op=True)
        assert work.get_future().wait()[0].dtype == dtype


def check_gradients_in_bfloat16():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).cuda())
    model.register_comm_hook(None, bf16_compress_hook)
    model(cuda(1.0 + rank)).backward()
    assert model.module.weight.grad.item() == 1.5


def assert_trains_as_one_process(spread, norm):
    def output_after_training(model, batches, probe):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).sin().mean().backward()
            optimizer.step()
        return model.eval()(probe).detach().cpu()

    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(6, 7), norm(7), nn.Tanh(), nn.Linear(7, 3))
    batches, model = torch.randn(4, 8, 6), spread(copy.deepcopy(alone).cuda())
    found = output_after_training(model, batches.chunk(2, 1)[rank].cuda(), batches[0].cuda())
    torch.testing.assert_close(found, output_after_training(alone, batches, batches[0]))


def check_fully_shard_averages_gradients():
    if torch.__version__ >= "2.6":
        fully_shard = import_module("torch.distributed.fsdp").fully_shard
        replicas = init_device_mesh("cuda", (2, 1), mesh_dim_names=("replicate", "shard"))
        for mesh in (None, replicas):
            assert_trains_as_one_process(partial(fully_shard, mesh=mesh), nn.LayerNorm)


def check_batch_norm_across_ranks():
    def spread(model):
        return nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))

    assert_trains_as_one_process(spread, nn.BatchNorm1d)


faulthandler.dump_traceback_later(180, exit=True)  # a hang shows where it is
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group(sys.argv[1])
checks = [each for name, each in list(globals().items()) if name.startswith("check_")]
for check in checks:
    check()
sys.stdout.write(f"{len(checks)} passed\n")
dist.barrier()
dist.destroy_process_group()
