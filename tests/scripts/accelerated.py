"""Accelerate with a shuffling loader, behind a progress bar, in epochs that end with a break."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from tqdm import tqdm

import faults
import lockstep

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
loader = torch.utils.data.DataLoader(torch.randn(300, 8), 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)

run = lockstep.resume(model, optimizer)
for _ in range(run.epoch, 6):
    bar = tqdm(run.batches(loader), disable=True)
    for points in bar:
        faults.at("forward", run.step + 1)
        with accelerator.accumulate(model):
            accelerator.backward(loss := (model(points) - points[:, :1]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            run.commit(loss=loss)
            faults.committed(run.step)
            if run.step % 10 == 0:
                break
    accelerator.wait_for_everyone()
    faults.at("epoch", run.step)

if accelerator.is_main_process:
    torch.save(net.state_dict(), os.environ.get("WEIGHTS", "model.pt"))
accelerator.end_training()
