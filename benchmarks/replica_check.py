"""What the replica check costs on 2 ranks, as a share of the steps between two checks.

The machine's noise is larger than that share, so two whole runs cannot show it. The check is timed
inside a real job instead, with its collective and the wait for the other rank.
"""

import os
import time
from pathlib import Path
from statistics import mean, median

import numpy as np

from benchmarks import loops, workload
from lockstep.recovery.replicas import ReplicaCheck
from lockstep_api.train import Train
from tests.harness.jobs import train
from tests.harness.local import Run

CHECKS = 20
DEFAULT = Train.model_fields["check_replicas_every_steps"].default
# The name, the steps between checks in this run, and the batch.
WORKLOADS = [("mlp", DEFAULT, 64), ("cnn", 25, 128), ("300 MB", 4, workload.BATCH)]


def build(name):
    check = ReplicaCheck.run

    def timed(self):
        began = time.monotonic()
        check(self)
        with Path(os.environ["SHARED"], f"checks-{os.environ['RANK']}").open("a") as log:
            log.write(f"{began} {time.monotonic()}\n")

    ReplicaCheck.run = timed
    return loops.build(name) if name in loops.WORKLOADS else workload.build(300)


def main(folder):
    for name, every, batch in WORKLOADS:
        (place := folder / name.replace(" ", "")).mkdir()
        loops.clock(place, "w+")
        settings = train(
            recipe="benchmarks.replica_check:build",
            params={"name": name},
            steps=every * (CHECKS + 1),
            batchSize=batch,
            optimizer=loops.OPTIMIZER,
            checkReplicasEverySteps=every,
        )
        Run(place, {"workers": 2, "train": settings}, env={"SHARED": str(place)}).finish()
        # Without the check after the first step, and those at the end.
        times = np.stack([np.loadtxt(place / f"checks-{rank}")[1 : CHECKS + 1] for rank in (0, 1)])
        began, ended = times[..., 0], times[..., 1]
        check = mean((ended - began).max(0))
        step = median((began[0, 1:] - ended[0, :-1]) / every)
        print(
            f"  {name}: a check {check * 1000:.1f} ms, a step {step * 1000:.1f} ms:"
            f" {check / (check + DEFAULT * step):.2%} at every {DEFAULT} steps"
        )
