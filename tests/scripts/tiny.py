"""A loop whose checkpoints are in `tests/stored`, so leave its model as it is."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import lockstep

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.2), nn.Linear(5, 1))
points = torch.randn(2, 3, 8, 4)[dist.get_rank() % 2]
model = (
    fully_shard(model) if "--sharded" in sys.argv else nn.parallel.DistributedDataParallel(model)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

run = lockstep.resume(model, optimizer, scheduler)
breaks = [int(step) for step in os.environ["STEPS"].split()]
while run.step < breaks[-1]:
    for inputs in run.batches(points):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        run.commit(loss=loss)
        if run.step in breaks:
            break

weights = {
    k: v.full_tensor() if "--sharded" in sys.argv else v for k, v in model.state_dict().items()
}
if dist.get_rank() == 0:
    torch.save(weights, os.environ["WEIGHTS"])
dist.barrier()
dist.destroy_process_group()
