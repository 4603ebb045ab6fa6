"""What a 300 MB checkpoint costs training, beside `async_save` and a blocking `torch.save`."""

import os
import shutil
import time
from itertools import pairwise
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks import contenders, workload
from benchmarks.launch import spread
from tests.harness.local import Run

MEGABYTES, SAVES, EVERY = 300, 6, 16


def blocking_save(folder, state):
    began = time.monotonic()
    with (folder / "blocking.pt").open("wb") as stream:
        torch.save(state, stream)
        stream.flush()
        os.fsync(stream.fileno())
    return time.monotonic() - began


def async_saves(folder, **options):
    """The stalls of a loop that trains between its saves, as Lockstep's does."""
    model, data = workload.model_and_data(MEGABYTES)
    optimizer, stalls = workload.optimizer_for(model), []
    for number in range(SAVES):
        for step in range(2):
            inputs, targets = workload.batch_of(data, step, 0, 1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        began = time.monotonic()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        path = folder / f"async-{number}"
        saving = dcp.async_save(state, checkpoint_id=path, no_dist=True, **options)
        stalls.append(time.monotonic() - began)
        saving.result()
        shutil.rmtree(path)
    return stalls


def main(folder):
    """One rank, so that the background write has a core, as it would beside a GPU."""
    torch.set_num_threads(1)
    model = workload.model_and_data(MEGABYTES)[0]
    state = model.state_dict(), [parameter.detach().clone() for parameter in model.parameters()]
    blocking = [blocking_save(folder, state) for _ in range(SAVES // 2)]
    settings = contenders.settings(MEGABYTES) | {
        "steps": SAVES * EVERY + EVERY - 1,
        "checkpoint": {"everySteps": EVERY},
    }
    Run(folder, {"train": settings}, env={"SHARED": str(folder)}).finish()
    blocking += [blocking_save(folder, state) for _ in range(SAVES // 2)]

    # The state is copied beside the next step, whose update waits for that copy.
    steps = [after - before for before, after in pairwise(contenders.step_times(folder))]
    first, *later = (seconds - median(steps) for seconds in steps[EVERY - 1 :: EVERY])
    print(f"  torch.save and fsync: {spread(blocking, '.3f')} s")
    print(f"  the stall: {spread(later, '.3f')} s, {median(later) / median(blocking):.2f} of it")
    print(f"  its first save: {first:.3f} s, {first / median(blocking):.2f} of it")
    # A stager that is kept reuses its buffers. Staging in the background is for GPUs.
    stager = DefaultStager(StagingOptions(False, False, False, False))
    for name, options in (("async_save", {}), ("with a kept stager", {"async_stager": stager})):
        theirs_first, *theirs = async_saves(folder, **options)
        print(
            f"  {name}: {spread(theirs, '.3f')} s, and {theirs_first:.3f} s the first time;"
            f" Lockstep has {median(later) / median(theirs):.2f} of it"
        )
    stager.close()
