"""Three local ranks of the same workload, under Lockstep, torchrun, torchft and Ray Train."""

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
RAY = "ray[train]==2.61.0"
# For peers whose servers listen on every interface: a network namespace with nothing but loopback.
ISOLATED = "unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"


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
    if not (packages := CACHE / "torchft-0.2.0").exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", f"--target={packages}"
        subprocess.run([*pip, "--no-warn-conflicts", TORCHFT[1]], check=True)
        subprocess.run([*pip, "--no-deps", TORCHFT[0]], check=True)
    command = *ISOLATED, sys.executable, "-m", "benchmarks.torchft_job", RANKS, megabytes
    with launch.running(folder, command, {"PYTHONPATH": python_path(packages)}):
        yield None


@contextlib.contextmanager
def ray_train(folder, megabytes):
    if not (packages := CACHE / "ray-2.61.0").exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", f"--target={packages}"
        subprocess.run([*pip, "--no-warn-conflicts", RAY], check=True)
    env = {
        "PYTHONPATH": python_path(packages),
        "RAY_USAGE_STATS_ENABLED": "0",
        # By default it looks at its workers, and takes their checkpoints, every 2 s.
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.02",
    }
    command = *ISOLATED, sys.executable, "-m", "benchmarks.ray_job", RANKS, megabytes
    with launch.running(folder, command, env):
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
