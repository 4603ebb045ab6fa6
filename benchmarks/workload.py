"""One model for both sides: a Lockstep recipe, and as a script the usual DDP loop for torchrun.

Each process logs "pid step time" when it has finished a step.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

BATCH = 48


def model_and_data(megabytes, batches=100):
    """Weights and momentum together take that much."""
    width = round((megabytes * 1e6 / 8) ** 0.5)
    model = nn.Sequential(
        nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 4)
    )
    inputs = torch.randn(batches * BATCH, 16)
    return model, TensorDataset(inputs, inputs[:, :4].argmax(1))


def finished(step, loss):
    if os.environ["RANK"] == "0" and (losses := Path(os.environ["SHARED"], "losses")).exists():
        with losses.open("a") as log:
            log.write(f"{time.monotonic()} {loss}\n")
    with Path(os.environ["SHARED"], "commits").open("a") as log:
        log.write(f"{os.getpid()} {step} {time.monotonic()}\n")
    time.sleep(float(os.environ.get("PAUSE", 0)))


def build(megabytes, batches=100):
    import lockstep

    model, data = model_and_data(megabytes, batches)
    ends = []

    def on_step(context):
        finished(context.step, context.metrics["loss"])
        ends[:] = [time.monotonic()]

    def note_gap(*_):
        """From the end of a step to the next forward pass, which is where a save stalls."""
        for end in ends:
            with Path(os.environ["SHARED"], "gaps").open("a") as log:
                log.write(f"{time.monotonic() - end}\n")

    if "GAPS" in os.environ:
        model.register_forward_pre_hook(note_gap)
    return lockstep.Recipe(model=model, train_data=data, on_step=on_step)


def usual_loop(megabytes):
    """It saves after every step, so that a restart has nothing to do again."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, data = model_and_data(megabytes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    path, step = Path(os.environ["SHARED"], "checkpoint.pt"), 0
    if path.exists():
        step, weights, momentum = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    wrapped = nn.parallel.DistributedDataParallel(model)
    while True:
        inputs, targets = data[
            step % 100 * BATCH + torch.arange(dist.get_rank(), BATCH, dist.get_world_size())
        ]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(wrapped(inputs), targets)
        loss.backward()
        optimizer.step()
        finished(step := step + 1, loss.item())
        if dist.get_rank() == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)


if __name__ == "__main__":
    usual_loop(float(sys.argv[1]))
