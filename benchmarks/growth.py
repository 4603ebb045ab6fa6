"""What a step and a recovery cost at ten times the data, the model and the length of the run."""

import contextlib
import itertools
import time
from statistics import median

from benchmarks import contenders
from benchmarks.launch import family_of
from tests.harness.chaos import commits
from tests.harness.jobs import train
from tests.harness.local import Run

CASES = {"usual": (3, 1000), "10 times the data": (3, 10_000), "10 times the model": (30, 1000)}
MARKS = (10_000, 40_000, 70_000, 100_000)


def memory(run):
    """A rank shares pages with its fork server until it writes to them."""
    sizes = [process.memory_full_info() for process in family_of(run.process)]
    resident, shared_once = sum(size.rss for size in sizes), sum(size.pss for size in sizes)
    return f"{resident / 1e6:.0f} MB RSS, {shared_once / 1e6:.0f} MB PSS"


def at_size(folder, title, megabytes, batches):
    settings = contenders.settings(megabytes)
    settings["params"]["batches"] = batches
    spec = {"workers": contenders.RANKS, "train": settings}
    with contextlib.closing(Run(folder, spec, env={"SHARED": str(folder)})) as run:
        contenders.wait_for_steps(folder, 60)
        log, held = commits(folder), memory(run)
        times = [at for pid, _, at in log if pid == log[0][0]]
        step = median(after - before for before, after in itertools.pairwise(times))
        recovery = median(contenders.kill_a_rank(folder, number) for number in range(3))
    print(
        f"  {title}: {1000 * step:.1f} ms a step, {recovery:.2f} s a recovery, {held}",
        flush=True,
    )


def over_time(folder):
    settings = train(
        steps=10**9,
        optimizer={"name": "adamw", "lr": 1e-5},
        evaluate={"everySteps": 1000},
        checkpoint={"everySteps": 1000},
    )
    with contextlib.closing(Run(folder, {"workers": 2, "train": settings})) as run:
        for number, mark in enumerate(MARKS, 1):
            run.wait_for(lambda mark=mark: time.sleep(0.5) or run.step() >= mark, "steps", 1800)
            step = 64_000 / run.report()["progress"]["samplesPerSecond"]
            line = f"  step {mark:,}: {memory(run)}, {step:.1f} ms a step"
            if number in (1, len(MARKS)):
                before = run.metrics().value("lockstep_recovery_seconds_total")
                run.ranks(1)[0].kill()
                total = run.wait_for(
                    lambda before=before: (
                        run.metrics().value("lockstep_recovery_seconds_total") - before
                    ),
                    "the recovery",
                )
                line += f", {total:.2f} s a recovery"
            print(line, flush=True)


def main(folder):
    for title, case in CASES.items():
        at_size(folder / title, title, *case)
    over_time(folder / "long")
