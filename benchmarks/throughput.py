"""Samples a second on 2 ranks, beside a bare DDP loop, the usual loop, Accelerate and Lightning.

A shared machine's speed drifts by more than the contenders differ. So all are started, and then
take turns of under a second, with every process of the others stopped.
"""

import contextlib
import os
import signal
import time
from collections import defaultdict
from statistics import mean, stdev

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks import loops
from benchmarks.launch import family_of, spread, torchrun
from tests.harness.jobs import train
from tests.harness.local import Run
from tests.harness.waiting import wait_for

# The images' contenders differ least, and take the fewest steps in a turn.
ROUNDS = {"mlp": 20, "cnn": 30, "images": 50}
SETTLE_SECONDS, TURN_SECONDS = 0.2, 0.6
GPUS = min(torch.cuda.device_count(), 2)
RANKS = GPUS or 2


def write_images(folder):
    generator = np.random.default_rng(0)
    for number in range(800):
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(generator.integers(256, size=(20, 20, 3), dtype=np.uint8))
        blobs.resize((160, 160)).save(folder / f"{number % 10}/{number}.jpg")


class Contender:
    def __init__(self, process, folder, batch):
        self._clock, self._batch = loops.clock(folder), batch
        wait_for(lambda: self._clock[0] > 5, f"the steps of {folder.name}", 300)
        self._processes = family_of(process)
        self._signal(signal.SIGSTOP)

    def _signal(self, number):
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def take_turn(self):
        """From the start of one step to the start of a later one."""
        before = self._clock[0]
        self._signal(signal.SIGCONT)
        time.sleep(SETTLE_SECONDS)
        wait_for(lambda: self._clock[0] > before, "a step")
        first, began = self._clock.tolist()
        time.sleep(TURN_SECONDS)
        last, ended = self._clock.tolist()
        self._signal(signal.SIGSTOP)
        return (last - first) * self._batch / (ended - began)


@contextlib.contextmanager
def lockstep(folder, name, env=()):
    settings = train(
        recipe="benchmarks.loops:build",
        params={"name": name},
        steps=loops.ENDLESS,
        batchSize=loops.WORKLOADS[name].batch,
        optimizer=loops.OPTIMIZER,
        checkpoint={"everySteps": loops.WORKLOADS[name].save_every},
    )
    spec = {"workers": RANKS, "gpusPerWorker": int(GPUS > 0), "train": settings}
    with contextlib.closing(Run(folder, spec, env={"SHARED": str(folder), **dict(env)})) as run:
        yield run.process


def ratio_of(pairs):
    """Of the means, since a median would leave out the turns that hold a checkpoint."""
    ours, theirs = map(mean, zip(*pairs, strict=True))
    error = stdev(a - b * ours / theirs for a, b in pairs) / theirs / len(pairs) ** 0.5
    return f"{ours / theirs:.2f} ± {error:.2f}"


def checkpoints_written(folder, name):
    last = max(folder.glob("run/checkpoints/*/manifest.json")).parent.name
    return int(last[5:14]) // loops.WORKLOADS[name].save_every


def measure(folder, name, peers, rounds):
    rates, pairs, contenders = defaultdict(list), defaultdict(list), {}
    with contextlib.ExitStack() as stack:
        for who in (*peers, "lockstep"):
            (place := folder / name / who).mkdir(parents=True)
            loops.clock(place, "w+")
            peer = torchrun(place, RANKS, "-m", "benchmarks.loops", name, who)
            process = stack.enter_context(peer if who in peers else lockstep(place, name))
            contenders[who] = Contender(process, place, loops.WORKLOADS[name].batch)
        # Lockstep runs between each two peers, so that no pause is long enough to be a fault.
        for _ in range(rounds):
            for pair in (peers[:2], peers[2:]):
                for who in (*pair[:1], "lockstep", *pair[1:]):
                    rates[who].append(contenders[who].take_turn())
                for who in pair:
                    pairs[who].append((rates["lockstep"][-1], rates[who][-1]))
    for who, found in rates.items():
        ratio = f"; Lockstep has {ratio_of(pairs[who])} of it" if who in peers else ""
        print(f"  {name}, {who}: {spread(found, ',.0f')}{ratio}", flush=True)
    print(f"  {name}: Lockstep saved {checkpoints_written(folder / name / 'lockstep', name)} times")


def main(folder):
    os.environ["IMAGES"] = str(folder / "images")
    write_images(folder / "images")
    for name in loops.WORKLOADS:
        measure(folder / "runs", name, list(loops.PEERS), ROUNDS[name])
