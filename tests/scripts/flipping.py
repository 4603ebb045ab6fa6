"""A DDP script in which a bit of the last rank's weights flips once, if there is a file $FLIP.

flipping.py LOOP    where LOOP is range, epochs or break
"""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lockstep

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(96, 8)
data = TensorDataset(inputs, inputs.argmax(1))
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
run = lockstep.resume(model, optimizer)


def train(x, y):
    if run.step == 13 and dist.get_rank() == dist.get_world_size() - 1:
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.environ.get("FLIP", ""))
            net[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 22
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


if sys.argv[1] == "range":
    for step in range(run.step, int(os.environ.get("STEPS", 16))):
        train(*data[(step + dist.get_rank()) % len(data)])
        run.commit()
else:
    for _ in range(run.epoch, 2):
        for batch in run.batches(loader):
            train(*batch)
            run.commit()
            if sys.argv[1] == "break" and run.step == 15:
                break
if dist.get_rank() == 0:
    torch.save(net.state_dict(), os.environ.get("WEIGHTS", "model.pt"))
