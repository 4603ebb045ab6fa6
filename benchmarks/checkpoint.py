"""What a 300 MB checkpoint costs training, beside a blocking `torch.save` with fsync."""

import os
import shutil
import time
import timeit
from statistics import median

import torch

from benchmarks import contenders, workload
from benchmarks.launch import spread
from lockstep.storage import checkpoints
from lockstep.storage.folder import Folder
from tests.harness.local import Run

MEGABYTES, SAVES, EVERY = 300, 6, 16


def blocking_save(folder, state):
    began = time.monotonic()
    with (folder / "blocking.pt").open("wb") as stream:
        torch.save(state, stream)
        stream.flush()
        os.fsync(stream.fileno())
    return time.monotonic() - began


def cpu_seconds(folder, state):
    def write():
        checkpoints.write(Folder(str(folder)), "background", 1, {"state": state})
        shutil.rmtree(folder / "background")

    calls = write, lambda: blocking_save(folder, state)
    return [median(timeit.repeat(call, timer=time.process_time, number=1)) for call in calls]


def main(folder):
    """One rank, so that the background write has a core, as it would beside a GPU."""
    model = workload.model_and_data(MEGABYTES)[0]
    state = model.state_dict(), [parameter.detach().clone() for parameter in model.parameters()]
    blocking = [blocking_save(folder, state) for _ in range(SAVES // 2)]
    settings = contenders.settings(MEGABYTES) | {
        "steps": SAVES * EVERY + EVERY - 1,
        "checkpoint": {"everySteps": EVERY},
    }
    Run(folder, {"train": settings}, env={"SHARED": str(folder), "GAPS": "1"}).finish()
    blocking += [blocking_save(folder, state) for _ in range(SAVES // 2)]

    gaps = list(map(float, (folder / "gaps").read_text().split()))
    first, *later = gaps[EVERY - 1 :: EVERY]
    print(f"  torch.save and fsync: {spread(blocking, '.3f')} s")
    print(f"  the stall: {spread(later, '.3f')} s, {median(later) / median(blocking):.2f} of it")
    print(f"  its first save: {first:.3f} s, {first / median(blocking):.2f} of it")
    ours, theirs = cpu_seconds(folder, state)
    print(f"  CPU time to write it: {ours:.2f} s in the background; torch.save {theirs:.2f} s")
