"""Trains a step with `fully_shard`, and prints the sides, dtypes and values that rank 0 sees."""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh, ones

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl")
meshes = [init_device_mesh(kind, (2,)) for kind in ("cuda", "cpu")]
data = torch.arange(8.0).view(2, 4)
facts = [
    [each.device.type for each in made]
    for mesh in meshes
    for made in [(distribute_tensor(data, mesh, [Shard(0)]), ones(2, device_mesh=mesh))]
]
facts += [mesh.device_type for mesh in meshes]
facts += [(ones(2, device_mesh=mesh) * 2).device_mesh.device_type for mesh in meshes]
type_when_compiled = torch.compile(lambda x, mesh: (x + 1, mesh.device_type), backend="eager")
facts += [type_when_compiled(data, mesh)[1] for mesh in meshes]
DTensor.from_local(data, meshes[0], [Shard(0)]).mul_(2)
model = torch.nn.Linear(4, 2, bias=False)
torch.nn.init.ones_(model.weight)
fully_shard(model, mesh=meshes[0])
offloaded = torch.nn.Linear(4, 2, bias=False)
torch.nn.init.ones_(offloaded.weight)
fully_shard(offloaded, mesh=meshes[0], offload_policy=CPUOffloadPolicy())
optimizer = torch.optim.SGD(offloaded.parameters(), lr=1)
offloaded(data.cuda()).sum().backward()
optimizer.step()
facts += [offloaded.weight.is_cuda, offloaded(data.cuda()).tolist()]
with torch.autocast("cuda", torch.bfloat16):
    result = model(data.cuda() + dist.get_rank())
result.sum().backward()
gradient = model.weight.grad.full_tensor()
if dist.get_rank() == 0:
    print(
        facts, data.sum().item(), result.is_cuda, result.dtype, gradient.is_cuda, gradient.tolist()
    )
dist.barrier()
dist.destroy_process_group()
