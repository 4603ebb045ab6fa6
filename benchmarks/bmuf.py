"""The time to a fixed Fashion-MNIST accuracy on 2 ranks, with and without a delayed link."""

import contextlib
import itertools
import statistics
import sys
import time

from tests.harness.jobs import train
from tests.harness.local import Run

TARGET, SEEDS = 0.86, 3
BMUF = {"name": "bmuf", "syncEverySteps": 25}
STRATEGIES = {
    "ddp": {"strategy": {"name": "ddp"}},
    "bmuf with no second copy": {"strategy": BMUF, "secondCopy": False},
    "bmuf": {"strategy": BMUF},
}


def time_to_target(folder, strategy, milliseconds, seed):
    settings = train(
        params={"model": "mlp", "data": "/usr/share/datasets/fashion-mnist"},
        epochs=30,
        batchSize=256,
        seed=seed,
        optimizer={"name": "sgd", "lr": 0.05, "momentum": 0.9},
        evaluate={"everySteps": 100},
        **strategy,
    )
    delay = ["unshare", "--net", sys.executable, "-m", "benchmarks.delay", str(milliseconds)]
    spec = {"processesPerWorker": 2, "train": settings}

    def reached():
        time.sleep(0.03)
        with contextlib.suppress(ValueError):  # a line may be half written
            return next(
                (e for e in run.history() if e.get("validationAccuracy", 0) >= TARGET), None
            )

    with contextlib.closing(Run(folder, spec, prefix=delay if milliseconds else ())) as run:
        run.wait_for((run.output / "history.jsonl").exists, "the first step")
        began = time.monotonic()
        step = run.wait_for(reached, f"an accuracy of {TARGET}", 600)["step"]
        return time.monotonic() - began, step


def main(folder):
    for milliseconds in (0, 5):
        results = {name: [] for name in STRATEGIES}
        for seed, name in itertools.product(range(SEEDS), STRATEGIES):
            place = folder / f"{name}-{milliseconds}-{seed}"
            results[name].append(time_to_target(place, STRATEGIES[name], milliseconds, seed))
        for name, runs in results.items():
            seconds, steps = zip(*runs, strict=True)
            print(
                f"  {milliseconds} ms each way, {name}: {statistics.median(seconds):.1f} s"
                f" ({min(seconds):.1f} to {max(seconds):.1f}), {statistics.median(steps)} steps",
                flush=True,
            )
