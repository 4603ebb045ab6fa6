"""What `lockstep.resume` costs a DDP script on 2 ranks that trains the Fashion-MNIST CNN.

The machine's noise is larger than that cost. So one job runs two copies of the model, only one of
them under `batches` and `commit`, and they take turns step by step.
"""

import contextlib
import itertools
import os
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import lockstep
from benchmarks import loops
from tests.harness.local import Run

STEPS, WARM_UP = 2000, 20


def steps(data, run=None):
    """A generator that takes one step at a time."""
    model = DistributedDataParallel(loops.timed_model("cnn", data))
    optimizer = loops.optimizer_for(model)
    loader = loops.loader_for(data, loops.WORKLOADS["cnn"], sampler=DistributedSampler(data))
    run = run and run(model, optimizer)
    while True:
        for inputs, targets in run.batches(loader) if run else loader:
            optimizer.zero_grad()
            (loss := cross_entropy(model(inputs), targets)).backward()
            optimizer.step()
            if run:
                run.commit(loss=loss)
            yield


def train():
    dist.init_process_group("gloo")
    data, seconds = loops.data_of("cnn"), np.zeros((STEPS, 2))
    both = steps(data, lockstep.resume), steps(data)
    for step, which in itertools.product(range(STEPS), (0, 1)):
        began = time.perf_counter()
        next(both[which])
        dist.barrier()  # so that a rank's delay counts for the copy that caused it
        seconds[step, which] = time.perf_counter() - began
    np.save(Path(os.environ["SHARED"], f"seconds-{dist.get_rank()}"), seconds[WARM_UP:])
    dist.destroy_process_group()


def main(folder):
    loops.clock(folder, "w+")
    spec = {"workers": 2, "restartStrategy": "InPlace", "command": ["python", "-m", __name__]}
    with contextlib.closing(Run(folder, spec, env={"SHARED": str(folder)})) as run:
        run.finish(timeout=1800)
    ours, theirs = np.load(folder / "seconds-0.npy").T
    extra, step = ours - theirs, theirs.mean()
    error = 2 * extra.std() / len(extra) ** 0.5
    print(
        f"  a step takes {step * 1000:.1f} ms, and {extra.mean() * 1000:.2f} ms more with a commit:"
        f" {extra.mean() / step:.2%} ± {error / step:.2%}"
    )


if __name__ == "__main__":
    train()
