"""What Lockstep's tracking and commits cost a script on 2 ranks: a DDP loop that trains the
Fashion-MNIST CNN, and the Hugging Face Trainer on distilgpt2.

The machine's noise is larger than that cost. So one job runs two copies of the CNN, only one of
them under `batches` and `commit`, and they take turns step by step. It then does the same on a
tenth of the data. Under the Trainer, the time in Lockstep's calls is measured directly.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, Subset

import lockstep
from benchmarks import loops
from tests.harness.local import Run

STEPS = 500
TRAINER_STEPS = 24
WARM_UP = 20

unseen = threading.local()
"""Holds the measurement, since Lockstep takes it for the process's and does not track it."""


def build(data):
    model = DistributedDataParallel(loops.timed_model("cnn", data))
    loader = loops.loader_for(data, loops.WORKLOADS["cnn"], sampler=DistributedSampler(data))
    return model, loops.optimizer_for(model), loader


def plain_steps(data):
    """A generator that takes one step at a time."""
    model, optimizer, loader = build(data)
    losses = []
    while True:
        for inputs, targets in loader:
            optimizer.zero_grad()
            (loss := cross_entropy(model(inputs), targets)).backward()
            losses.append(loss.item())
            optimizer.step()
            yield


def take_turns_with(other):
    """`unseen.take_turn` times the step that has just ended, and then one of the other copy."""
    clock = [time.perf_counter()]

    def lap():
        dist.barrier()  # so that a rank's delay counts for the copy that caused it
        clock.append(time.perf_counter())

    def take_turn():
        lap()
        next(other)
        lap()

    unseen.take_turn, unseen.clock = take_turn, clock


def train_cnn(data, name):
    model, optimizer, loader = build(data)
    take_turns_with(plain_steps(data))
    losses = []  # a history that grows
    run = lockstep.resume(model, optimizer)
    while run.step < STEPS:
        for inputs, targets in run.batches(loader):
            unseen.take_turn()
            optimizer.zero_grad()
            (loss := cross_entropy(model(inputs), targets)).backward()
            losses.append(loss.item())
            optimizer.step()
            run.commit(loss=loss)
    seconds = np.reshape(np.diff(unseen.clock), (-1, 2))[WARM_UP:]
    np.save(Path(os.environ["SHARED"], f"{name}-{dist.get_rank()}"), seconds)


def train_trainer():
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from lockstep.integrations.transformers import resume
    from lockstep.script.state import ScriptState

    def timed(method):
        @functools.wraps(method)
        def call(*arguments, **options):
            if method.__name__ != "commit":  # where a collective would make it copy the weights
                dist.barrier()  # waiting for a slower rank is not Lockstep's doing
            began = time.perf_counter()
            result = method(*arguments, **options)
            unseen.laps[-1][0] += time.perf_counter() - began
            return result

        return call

    class Laps(TrainerCallback):
        def on_step_begin(self, *_, **__):
            unseen.laps.append([0, time.perf_counter()])

    unseen.laps = [[0, 0]]
    for name in ("before_step", "commit", "mark"):
        setattr(ScriptState, name, timed(getattr(ScriptState, name)))
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows = [{"input_ids": one, "labels": one} for one in torch.randint(50_000, (1000, 32))]
    options = {"per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no"}
    arguments = TrainingArguments(max_steps=TRAINER_STEPS, use_cpu=True, report_to=[], **options)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Laps()])
    trainer.train(resume_from_checkpoint=resume(trainer))
    inside, began = np.array(unseen.laps[4:]).T
    steps = np.diff(began)
    seconds = np.stack([steps, steps - inside[:-1]], 1)
    np.save(Path(os.environ["SHARED"], f"trainer-{dist.get_rank()}"), seconds)


def show(what, seconds):
    ours, theirs = seconds.T
    extra, step = ours - theirs, theirs.mean()
    error = 2 * extra.std() / len(extra) ** 0.5
    print(
        f"  {what}: a step takes {step * 1000:.1f} ms, and {extra.mean() * 1000:.2f} ms more with"
        f" Lockstep: {extra.mean() / step:.2%} ± {error / step:.2%}"
    )


def main(folder):
    loops.clock(folder, "w+")
    for name in os.environ.get("WORKLOADS", "all tenth trainer").split():
        command = ["python", "-m", __name__, name]
        spec = {"workers": 2, "restartStrategy": "InPlace", "command": command}
        with contextlib.closing(Run(folder / name, spec, env={"SHARED": str(folder)})) as run:
            run.finish(timeout=1800)
        seconds = np.load(folder / f"{name}-0.npy")
        show({"all": "the CNN", "tenth": "on a tenth of the data"}.get(name, name), seconds)
        if name == "all":
            show("its first half", seconds[: len(seconds) // 2])
            show("its second half", seconds[len(seconds) // 2 :])


if __name__ == "__main__":
    if sys.argv[1] == "trainer":
        train_trainer()
    else:
        dist.init_process_group("gloo")
        images = loops.data_of("cnn")
        train_cnn(images if sys.argv[1] == "all" else Subset(images, range(6000)), sys.argv[1])
        dist.destroy_process_group()
