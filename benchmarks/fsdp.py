"""FSDP on 4 ranks: its step and memory beside stock FSDP2 and DDP, and recovery beside torchrun."""

import contextlib
import itertools
import os
import time
from statistics import median

import psutil

from benchmarks import contenders, launch
from tests.harness.chaos import commits
from tests.harness.jobs import train
from tests.harness.local import Run
from tests.harness.tools import ROOT

RANKS, STEPS, KILLS, MEGABYTES = 4, 20, 4, 50
ROUNDS = int(os.environ.get("ROUNDS", 3))
SCRIPT = ROOT / "benchmarks/fsdp_workload.py"
# Without huge pages and glibc's caches, the resident memory is what the tensors take.
_EXACT_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072"}


@contextlib.contextmanager
def lockstep(folder, strategy, env=(), **fields):
    settings = train(
        recipe="benchmarks.fsdp_workload:build",
        params={"megabytes": MEGABYTES},
        batchSize=8,
        steps=10**9,
        optimizer={"name": "adamw", "lr": 1e-4},
        strategy={"name": strategy},
        **fields,
    )
    spec = {"workers": RANKS, "train": settings}
    with contextlib.closing(Run(folder, spec, env={"SHARED": str(folder), **dict(env)})):
        yield


def stock(folder, strategy, env=()):
    return launch.torchrun(folder, RANKS, SCRIPT, strategy, MEGABYTES, env=dict(env))


CONTENDERS = {
    "Lockstep's fsdp": lambda folder, env: lockstep(folder, "fsdp", env),
    "stock FSDP2": lambda folder, env: stock(folder, "fsdp", env),
    "Lockstep's fsdp, no second copy": lambda f, env: lockstep(f, "fsdp", env, secondCopy=False),
    "Lockstep's ddp": lambda folder, env: lockstep(folder, "ddp", env),
    "stock DDP": lambda folder, env: stock(folder, "ddp", env),
    "stock DDP with gradient_as_bucket_view": lambda folder, env: stock(folder, "views", env),
}


def step_seconds(folder, contender):
    with contender(folder, {}):
        contenders.wait_for_steps(folder, STEPS + 5, RANKS)
    ends = sorted({step: at for _, step, at in commits(folder)}.values())[4:-1]
    return median(after - before for before, after in itertools.pairwise(ends))


def peak_megabytes(folder, contender):
    """Of the rank that takes most, over what it had before it built its model."""
    peaks = {}
    with contender(folder, _EXACT_MEMORY):
        while len(commits(folder)) < 8 * RANKS:
            time.sleep(0.002)
            for file in folder.glob("baseline-*"):
                memory = psutil.Process(int(file.name.partition("-")[2])).memory_info()
                if baseline := file.read_text():
                    used = memory.rss - memory.shared - int(baseline)
                    peaks[file] = max(peaks.get(file, 0), used)
    return max(peaks.values()) / 1e6


def recovery_seconds(folder, running):
    times = []
    with running:
        for number in range(KILLS):
            contenders.wait_for_steps(folder, 3, RANKS)
            times.append(contenders.kill_a_rank(folder, number, RANKS))
    return times


def compare_steps(folder):
    seconds = {name: [] for name in list(CONTENDERS)[:3]}
    for number, name in itertools.product(range(ROUNDS), seconds):
        seconds[name].append(step_seconds(folder / f"{name} {number}", CONTENDERS[name]))
    for name, times in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(times, seconds["stock FSDP2"], strict=True)]
        print(f"  {name}: a step takes {median(times):.3f} s, {launch.spread(ratios)} of stock")


def compare_memory(folder):
    peaks = {name: peak_megabytes(folder / name, one) for name, one in CONTENDERS.items()}
    for name, peak in peaks.items():
        print(f"  {name}: {peak:.0f} MB at most, {peak / peaks['stock DDP']:.2f} of stock DDP's")


def compare_recovery(folder):
    ours = recovery_seconds(folder / "ours", lockstep(folder / "ours", "fsdp"))
    print(f"  Lockstep recovers in {launch.spread(ours)} s")
    for name, options in (("torchrun", ()), ("torchrun with fork", launch.FORK)):
        arguments = "--max-restarts=100", *options, SCRIPT, "fsdp", MEGABYTES, "--saves"
        theirs = recovery_seconds(folder / name, launch.torchrun(folder / name, RANKS, *arguments))
        ratio = median(theirs) / median(ours)
        print(f"  {name} and DCP: {launch.spread(theirs)} s, {ratio:.1f} times as long")


def main(folder):
    compare_steps(folder)
    compare_memory(folder)
    compare_recovery(folder)
