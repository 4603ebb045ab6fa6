"""One trial: fits a line, and reports its loss at each step."""

import argparse
import os
import time

import torch

import lockstep

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(256, 4)
targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]])
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), options.lr)

for step in range(1, options.steps + 1):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    lockstep.report(step=step, total_steps=options.steps, loss=loss.item())
    time.sleep(0.15)  # a real model's steps take a while

torch.save(model.state_dict(), os.path.join(os.environ["LOCKSTEP_RUN_DIR"], "model.pt"))
