"""Kills a training process every two seconds, and compares with an uninterrupted run."""

import contextlib
import hashlib
import itertools
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.harness.jobs import train
from tests.harness.local import Run

SPEC = {"workers": 3, "train": train(params={"model": "cnn", "dropout": 0.2}, epochs=40)}


def kill_ranks(run):
    run.wait_for_step(1)
    for worker in itertools.cycle(range(SPEC["workers"])):
        time.sleep(2)
        if run.process.poll() is not None:
            return
        for rank in run.ranks(worker):
            with contextlib.suppress(psutil.Error):
                print(
                    f"  step {run.step()}: SIGKILL to the training process of worker {worker}",
                    flush=True,
                )
                rank.kill()


def digest_of(title, disturb):
    print(title, flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Run(Path(folder), SPEC)) as run,
    ):
        disturb(run)
        status = run.finish().status
        digest = hashlib.sha256(
            b"".join(t.numpy().tobytes() for t in run.weights().values())
        ).hexdigest()
    print(f"  {status['message']}\n  failures {status['failures']}, weights {digest[:16]}")
    return digest


if __name__ == "__main__":
    uninterrupted = digest_of(
        "An uninterrupted run on 3 workers, with dropout and batch norm:", lambda run: None
    )
    if digest_of("The same run, under fire:", kill_ranks) != uninterrupted:
        sys.exit("The weights differ.")
    print("The weights are the same, bit for bit.")
