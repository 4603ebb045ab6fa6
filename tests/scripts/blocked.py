"""After a dead rank's collective the others go on, until they block where the argument says.

It never chooses a current device, as many scripts do not.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import faults
import lockstep

PLACE = sys.argv[1]
# More than the thousand or so kernels that CUDA queues before a launch blocks.
LAUNCHES = 3000 if torch.cuda.is_available() else 3
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 2))
model = model.to(device)


def kernel(values):
    return values.sin() * 2


def fill_the_queue(gradient):
    """In the backward pass, behind a collective."""
    dist.all_reduce(values := torch.ones(8, device=gradient.device))
    for _ in range(LAUNCHES):
        values = kernel(values)


if PLACE == "fsdp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cuda", [dist.get_world_size()])
    wrapped = fully_shard(model, mesh=mesh)
else:
    wrapped = nn.parallel.DistributedDataParallel(model)
if PLACE == "compiled":
    kernel = torch.compile(kernel, backend="inductor" if torch.cuda.is_available() else "eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

run = lockstep.resume(wrapped, optimizer)
for step in range(run.step, 8):
    faults.at("forward", step + 1)
    inputs = torch.randn(4, 16, generator=torch.Generator().manual_seed(9 * step + faults.RANK))
    if PLACE == "tolist":
        dist.all_reduce(count := torch.ones(1, device=device))
        assert count.tolist() == [dist.get_world_size()]
    outputs = wrapped(inputs.to(next(model.parameters()).device))
    if PLACE != "tolist":
        outputs.register_hook(fill_the_queue)
    outputs.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    run.commit()
    faults.committed(run.step)

own = {name: getattr(one, "_local_tensor", one).cpu() for name, one in model.state_dict().items()}
if faults.RANK == 0:
    torch.save(own, os.environ["WEIGHTS"])
dist.barrier()
