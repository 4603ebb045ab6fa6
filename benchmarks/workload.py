"""One model for all sides: a Lockstep recipe, and a DDP script.

    workload.py MEGABYTES STEPS     saves a checkpoint at that interval, for torchrun
    workload.py MEGABYTES resume    uses lockstep.resume

Each process logs "pid step time" when it has finished a step.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

BATCH = 48


def model_and_data(megabytes):
    """Weights and momentum together take that much."""
    width = round((megabytes * 1e6 / 8) ** 0.5)
    model = nn.Sequential(
        nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 4)
    )
    inputs = torch.randn(100 * BATCH, 16)
    return model, TensorDataset(inputs, inputs[:, :4].argmax(1))


def finished(step, loss):
    if os.environ["RANK"] == "0" and (losses := Path(os.environ["SHARED"], "losses")).exists():
        with losses.open("a") as log:
            log.write(f"{time.monotonic()} {loss}\n")
    with Path(os.environ["SHARED"], "commits").open("a") as log:
        log.write(f"{os.getpid()} {step} {time.monotonic()}\n")
    if pause := os.environ.get("PAUSE"):
        time.sleep(float(pause))
        _die_on_request()


def _die_on_request():
    """On the cluster, where the benchmark does not know the processes by their IDs."""
    if os.environ["RANK"] == "0" and (request := Path(os.environ["SHARED"], "kill")).exists():
        request.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def build(megabytes):
    import lockstep

    model, data = model_and_data(megabytes)

    def on_step(context):
        finished(context.step, context.metrics["loss"])

    return lockstep.Recipe(model=model, train_data=data, on_step=on_step)


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)


def batch_of(data, step, rank, ranks):
    return data[step % 100 * BATCH + torch.arange(rank, BATCH, ranks)]


def _set_up(megabytes):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, data = model_and_data(megabytes)
    return model, optimizer_for(model), data


def take_step(wrapped, optimizer, data, step):
    inputs, targets = batch_of(data, step, dist.get_rank(), dist.get_world_size())
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(wrapped(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.item()


def usual_loop(megabytes, save_every):
    """If it saves after every step, a restart has nothing to do again."""
    model, optimizer, data = _set_up(megabytes)
    path, step = Path(os.environ["SHARED"], "checkpoint.pt"), 0
    if path.exists():
        step, weights, momentum = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    while True:
        loss = take_step(wrapped, optimizer, data, step)
        finished(step := step + 1, loss)
        if dist.get_rank() == 0 and step % save_every == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)


def resuming_loop(megabytes):
    import lockstep

    model, optimizer, data = _set_up(megabytes)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    run = lockstep.resume(wrapped, optimizer)
    while True:
        loss = take_step(wrapped, optimizer, data, run.step)
        run.commit(loss=loss)
        finished(run.step, loss)


if __name__ == "__main__":
    if sys.argv[2] == "resume":
        resuming_loop(float(sys.argv[1]))
    else:
        usual_loop(float(sys.argv[1]), int(sys.argv[2]))
