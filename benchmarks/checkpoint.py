"""What a 300 MB checkpoint costs training, beside a blocking `torch.save` with fsync."""

import itertools
import os
import time
from statistics import median

import torch

from benchmarks import contenders, workload
from benchmarks.launch import spread
from tests.harness.chaos import commits
from tests.harness.local import Run

MEGABYTES, SAVES, EVERY = 300, 6, 16


def blocking_save(folder, state):
    began = time.monotonic()
    with (folder / "blocking.pt").open("wb") as stream:
        torch.save(state, stream)
        stream.flush()
        os.fsync(stream.fileno())
    return time.monotonic() - began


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
    steps = [after[2] - before[2] for before, after in itertools.pairwise(commits(folder))]
    usual = median(steps[1 : EVERY - 1] + steps[EVERY - 2 :: EVERY])
    cycles = [
        sum(steps[start:][:EVERY]) - EVERY * usual
        for start in range(EVERY - 1, len(steps) - EVERY, EVERY)
    ]
    print(f"  torch.save and fsync: {spread(blocking, '.3f')} s")
    print(f"  the stall: {spread(later, '.3f')} s, {median(later) / median(blocking):.2f} of it")
    print(f"  its first save: {first:.3f} s, {first / median(blocking):.2f} of it")
    print(f"  all time lost until the next save: {spread(cycles, '.3f')} s")
