"""Recovery early and late in a stream, and memory along it, on 2 ranks.

Rank 1 kills itself in the steps after sample 1,000 and after sample 1,000,000, five times each.
"""

import contextlib
import json
import os
import signal
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.launch import spread
from tests.harness.jobs import train
from tests.harness.local import Run
from tests.recipes import streams

BATCH, TOTAL, FILES, APART = 200, 1_200_000, 4, 3
KILLS = {at: [at // BATCH + APART * n + 1 for n in range(5)] for at in (1_000, 1_000_000)}


def build(kind, folder):
    def on_step(context):
        memory = psutil.Process().memory_info().rss if context.step % 100 == 0 else None
        with Path(folder, f"{kind}-{context.rank}").open("a") as log:
            log.write(json.dumps([context.step, time.monotonic(), memory]) + "\n")
        mark = Path(folder, f"{kind}-killed-{context.step}")
        is_due = any(context.step in steps for steps in KILLS.values())
        if is_due and context.rank == 1 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    data = streams.Seeking(2 * TOTAL) if kind == "own" else streams.hugging_face(folder)
    return streams.recipe(data, on_step=on_step)


def main(folder):
    for n in range(FILES):
        lines = (f'{{"n": {i}}}\n' for i in range(n, TOTAL, FILES))
        (folder / f"{n}.jsonl").write_text("".join(lines))
    for kind in ("own", "datasets"):
        settings = train(
            recipe=f"{__name__}:build",
            params={"kind": kind, "folder": str(folder)},
            steps=KILLS[1_000_000][-1] + 10,
            batchSize=BATCH,
            optimizer={"name": "sgd", "lr": 1e-12},
        )
        with contextlib.closing(Run(folder / kind, {"workers": 2, "train": settings})) as run:
            assert run.finish(timeout=1800).status["failures"] == 10
        entries = list(map(json.loads, (folder / f"{kind}-0").read_text().splitlines()))
        at = {step: time for step, time, _ in entries}
        early, late = ([at[step + 1] - at[step] for step in steps] for steps in KILLS.values())
        memory = {step * BATCH: size / 1e6 for step, _, size in entries if size}
        print(
            f"  {kind}: recovery takes {spread(early)} s early and {spread(late)} s late,"
            f" {median(late) / median(early):.2f} times as long; rank 0 has"
            f" {memory[100_000]:.0f} MB at sample 100,000"
            f" and {memory[1_000_000]:.0f} MB at 1,000,000"
        )
