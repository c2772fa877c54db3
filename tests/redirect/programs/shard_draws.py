"""Prints whether two ranks draw the same numbers for the parts of distributed tensors."""

import os
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

is_public = torch.__version__ >= "2.5"
tensors = import_module("torch.distributed.tensor" if is_public else "torch.distributed._tensor")
draws = import_module(tensors.__name__ + ("._random" if is_public else ".random"))


def are_alike(tensor):
    dist.all_gather_object(parts := [None, None], tensor.to_local().tolist())
    return parts[0] == parts[1]


def draw(how):
    return tensors.randn(4, device_mesh=mesh, placements=[how])


def draw_after_seeding():
    draws.manual_seed(5, mesh)
    torch.cuda.manual_seed(5)
    return draw(tensors.Shard(0)).to_local().tolist()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (2,))
torch.manual_seed(0)
facts = {"is_cuda": draw(tensors.Shard(0)).to_local().is_cuda}
for name, how in {"shards": tensors.Shard(0), "replicas": tensors.Replicate()}.items():
    made = draw(how)
    facts[name] = [are_alike(made), are_alike(torch.nn.init.normal_(made))]
facts["repeats"] = draw_after_seeding() == draw_after_seeding()
if torch.__version__ < "2.9":  # later, the ranks must keep their generators in step themselves
    torch.manual_seed(dist.get_rank())
facts["replicas"].append(are_alike(draw(tensors.Replicate())))
layer = parallelize_module(torch.nn.Linear(2, 2).cuda(), mesh, ColwiseParallel())
facts["shards"].append(are_alike(torch.nn.init.normal_(layer.weight.detach())))
if dist.get_rank() == 0:
    print(facts)
dist.barrier()
dist.destroy_process_group()
