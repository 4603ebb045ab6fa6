"""Three local ranks of the same workload, under Lockstep, torchrun and torchft."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from benchmarks import launch
from tests.harness.chaos import commits
from tests.harness.jobs import train
from tests.harness.local import Run, python_path
from tests.harness.tools import CACHE, ROOT
from tests.harness.waiting import wait_for

RANKS = 3
# torchft does not import with the opentelemetry of our constraints, so both are kept apart.
TORCHFT = "torchft==0.2.0", "opentelemetry-exporter-otlp-proto-http==1.39.1"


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
def lockstep(folder, megabytes, recovery="live", env=()):
    spec = {"workers": RANKS, "train": settings(megabytes) | {"recovery": recovery}}
    run = Run(folder, spec, env={"SHARED": str(folder), **dict(env)})
    try:
        yield run
    finally:
        run.close()


def handover(folder, megabytes):
    return lockstep(folder, megabytes, "handover")


@contextlib.contextmanager
def torchrun(folder, megabytes, *options, save_every=1):
    script = ROOT / "benchmarks/workload.py"
    arguments = "--max-restarts=1000", *options, script, megabytes, save_every
    with launch.torchrun(folder, RANKS, *arguments):
        yield None


def forking_torchrun(folder, megabytes, save_every=1):
    return torchrun(folder, megabytes, *launch.FORK, save_every=save_every)


@contextlib.contextmanager
def torchft(folder, megabytes):
    """In a network namespace of its own, since its servers listen on every interface."""
    if not (packages := CACHE / "torchft-0.2.0").exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", f"--target={packages}"
        subprocess.run([*pip, "--no-warn-conflicts", TORCHFT[1]], check=True)
        subprocess.run([*pip, "--no-deps", TORCHFT[0]], check=True)
    isolated = "unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"
    command = *isolated, sys.executable, "-m", "benchmarks.torchft_job", RANKS, megabytes
    with launch.running(folder, command, {"PYTHONPATH": python_path(packages)}):
        yield None


def wait_for_steps(folder, count, ranks=RANKS):
    seen = len(commits(folder))
    wait_for(lambda: time.sleep(0.3) or len(commits(folder)) >= seen + count * ranks, "steps", 300)


def step_times(folder):
    """When each step was first finished, by any rank."""
    return sorted({step: at for _, step, at in reversed(commits(folder))}.values())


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
