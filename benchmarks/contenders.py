"""Three local ranks of the same workload, under Lockstep and under torchrun."""

import contextlib
import os
import signal
import time

from benchmarks import launch
from tests.harness.chaos import commits
from tests.harness.jobs import train
from tests.harness.local import Run
from tests.harness.tools import ROOT
from tests.harness.waiting import wait_for

RANKS = 3


def settings(megabytes, recipe="benchmarks.workload:build"):
    optimizer = {"name": "sgd", "lr": 0.001, "momentum": 0.9}
    return train(
        recipe=recipe,
        params={"megabytes": megabytes},
        batchSize=48,
        steps=10**9,
        optimizer=optimizer,
    )


@contextlib.contextmanager
def lockstep(folder, megabytes, recovery="live"):
    spec = {"workers": RANKS, "train": settings(megabytes) | {"recovery": recovery}}
    run = Run(folder, spec, env={"SHARED": str(folder)})
    try:
        yield run
    finally:
        run.close()


def handover(folder, megabytes):
    return lockstep(folder, megabytes, "handover")


@contextlib.contextmanager
def torchrun(folder, megabytes):
    script = ROOT / "benchmarks/workload.py"
    with launch.torchrun(folder, RANKS, "--max-restarts=1000", script, megabytes):
        yield None


def wait_for_steps(folder, count, ranks=RANKS):
    seen = len(commits(folder))
    wait_for(lambda: time.sleep(0.3) or len(commits(folder)) >= seen + count * ranks, "steps", 300)


def kill_a_rank(folder, number, ranks=RANKS):
    """The seconds from SIGKILL to the first step that a new process finishes."""
    before = commits(folder)
    known = {pid for pid, _, _ in before}
    alive = sorted(list(dict.fromkeys(pid for pid, _, _ in reversed(before)))[:ranks])
    killed_at = time.monotonic()
    os.kill(alive[number % ranks], signal.SIGKILL)

    def newcomers():
        time.sleep(0.5)  # so that looking does not slow the recovery down
        return [at for pid, _, at in commits(folder) if pid not in known]

    return min(wait_for(newcomers, "the recovery", 300)) - killed_at
