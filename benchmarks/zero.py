"""An unchanged Trainer under ZeRO-3: its step, and its progress with a kill every minute.

torchrun restarts from DeepSpeed's own checkpoints, and is tried with several intervals.
"""

import contextlib
import os
import re
import time
from pathlib import Path

from benchmarks import fine_tuning
from benchmarks.fine_tuning import UNDER_LOCKSTEP, UNDER_TORCHRUN, Job

FILES = {"train.py": Path(__file__).with_name("zero_job.py").read_text()}
MINUTES = int(os.environ.get("MINUTES", 2))
NEVER = 10**5
INTERVALS = 3, 8, 20
LOCKSTEP = [*UNDER_LOCKSTEP, "python", "train.py", str(NEVER)]


def torchrun(save_steps):
    return [*UNDER_TORCHRUN, "train.py", str(save_steps)]


def steps_through_kills(folder, command):
    """From its twelfth step on, with a kill in the middle of each minute."""

    def step():
        return int(re.findall(r"finished step (\d+)", "".join(job.log))[-1])

    with contextlib.closing(Job(folder, command, FILES, "deepspeed")) as job:
        job.steps(12)
        began, first = time.monotonic(), step()
        for minute in range(MINUTES):
            time.sleep(max(began + 60 * minute + 30 - time.monotonic(), 0))
            job.rank(minute).kill()
        time.sleep(began + 60 * MINUTES - time.monotonic())
        print(*(f"  {line}" for line in job.log if line.startswith("recovered")), sep="", end="")
        return step() - first


def main(folder):
    with contextlib.ExitStack() as stack:
        commands = LOCKSTEP, torchrun(NEVER)
        fine_tuning.compare_steps(
            *fine_tuning.side_by_side(stack, folder, commands, FILES, "deepspeed")
        )
    if not MINUTES:
        return
    ours = steps_through_kills(folder / "killed", LOCKSTEP)
    print(f"  {ours} steps in {MINUTES} minutes", flush=True)
    for interval in INTERVALS:
        theirs = steps_through_kills(folder / str(interval), torchrun(interval))
        print(
            f"  {theirs} under torchrun with a checkpoint every {interval} steps:"
            f" Lockstep takes {ours / theirs:.2f} times as many",
            flush=True,
        )
