"""A script with slow steps, which prints what each of them uses."""

import argparse
import os
import time

import torch

import lockstep

VERSION = "first"
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=100_000)
options = parser.parse_args()

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), options.lr)
run = lockstep.resume(model, optimizer)
for _ in range(run.step, options.steps):
    loss = model(torch.ones(2)).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.commit(loss=loss.item())
    print(f"{VERSION} code took step {run.step} with lr {optimizer.param_groups[0]['lr']}")
    time.sleep(0.1)
torch.save(model.module.state_dict(), os.environ["LOCKSTEP_RUN_DIR"] + "/model.pt")
