"""A recipe whose hooks log their calls, and stop it as its parameters say."""

import json
import os
import signal
from pathlib import Path

import torch

import lockstep
from lockstep.recipes.data.arrays import digits


def build(folder, stop_at=None, stopper=None):
    folder, data = Path(folder), digits()

    def log(hook, context):
        has_results = os.path.exists(f"{context.run_dir}/result.json")
        entry = [hook, context.step, context.rank, has_results, sorted(context.metrics)]
        with (folder / "calls").open("a") as stream:
            stream.write(json.dumps(entry) + "\n")
        if (mark := folder / f"kill-{hook}-{context.rank}").exists():
            mark.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step(context):
        if context.step == stop_at and stopper in (None, context.rank):
            context.stop()

    return lockstep.Recipe(
        model=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)),
        train_data=data.train,
        validation_data=data.validation,
        on_step=on_step,
        on_evaluate=lambda context: log("evaluate", context),
        on_end=lambda context: log("end", context),
    )


def calls(folder):
    return list(map(json.loads, (folder / "calls").read_text().splitlines()))
