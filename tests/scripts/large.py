"""A state of any size with a short step: a recipe, and a DDP script that needs no Lockstep.

    large.py MEBIBYTES STEPS [SAVE_SECONDS]     with the last argument it calls lockstep.resume

Each process logs "pid step time" to $SHARED/commits after a step. To $SHARED/starts it logs when
it began to build, to $SHARED/peaks its peak memory, and to $SHARED/needs its container's.
"""

import os
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

WIDTH = 1024
BATCH = 4


def log(name, *values):
    with Path(os.environ["SHARED"], name).open("a") as file:
        print(os.getpid(), *values, file=file)


def model_and_data(mebibytes):
    """The weights and AdamW's two moments take that much."""
    log("starts", time.monotonic())
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(max(round(mebibytes / 12), 1))]
    for layer in layers:
        layer.weight.data *= 3**0.5  # or the gradients would become denormal, and slow
    inputs = torch.randn(1000 * BATCH, WIDTH)
    return nn.Sequential(*layers), TensorDataset(inputs, inputs.argmax(1))


def table(path):
    rows = map(str.split, Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}


def finished(step):
    log("commits", step, time.monotonic())
    status = table("/proc/self/status")
    log("peaks", 1024 * status["VmHWM:"])
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        in_container = table("/sys/fs/cgroup/memory/memory.stat")["total_rss"]
        log("needs", in_container + 1024 * (status["VmHWM:"] - status["VmRSS:"]))
    if not Path(os.environ["SHARED"], "hurry").exists():
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)


def log_weights(model):
    """Of this rank's shards."""
    weights = (getattr(one, "_local_tensor", one).detach() for one in model.parameters())
    log("sums", sum(zlib.crc32(one.numpy()) for one in weights))


def build(mebibytes):
    import lockstep

    model, data = model_and_data(mebibytes)
    return lockstep.Recipe(
        model=model,
        train_data=data,
        on_step=lambda context: finished(context.step),
        on_end=lambda _: log_weights(model),
    )


def main(mebibytes, steps, save_seconds=None):
    model, data = model_and_data(mebibytes)
    dist.init_process_group("gloo")
    optimizer = optimizer_for(model)
    wrapped = nn.parallel.DistributedDataParallel(model)
    run = None
    if save_seconds:
        import lockstep

        run = lockstep.resume(wrapped, optimizer, checkpoint_every_seconds=save_seconds)
    for step in range(run.step if run else 0, int(steps)):
        rows = step % 1000 * BATCH + torch.arange(dist.get_rank(), BATCH, dist.get_world_size())
        inputs, targets = data[rows]
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs), targets).backward()
        optimizer.step()
        if run:
            run.commit()
        finished(step + 1)
    log_weights(model)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
