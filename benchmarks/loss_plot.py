"""Draws docs/loss.svg: the loss over a minute in which a rank is killed every ten seconds."""

import time

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import contenders, goodput
from tests.harness.tools import ROOT

KILLS, INTERVAL = 5, 10
CONTENDERS = {name: goodput.CONTENDERS[name] for name in list(goodput.CONTENDERS)[:3]}


def record(folder, contender):
    folder.mkdir()
    (folder / "losses").touch()
    with contender(folder, 3):
        contenders.wait_for_steps(folder, 1)
        began = time.monotonic()
        for number in range(1, KILLS + 1):
            time.sleep(max(began + number * INTERVAL - time.monotonic(), 0))
            contenders.kill_a_rank(folder, number)
        time.sleep(max(began + (KILLS + 1) * INTERVAL - time.monotonic(), 0))
    times, losses = np.loadtxt(folder / "losses").T
    return times - times[0], losses


def main(folder):
    plt.rcParams.update(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for label, contender in CONTENDERS.items():
        times, losses = record(folder / label, contender)
        steps = len(contenders.step_times(folder / label))
        seconds = np.arange(0, (KILLS + 1) * INTERVAL, 0.25)
        recent = [losses[: np.searchsorted(times, at) + 1][-100:].mean() for at in seconds]
        axes.plot(seconds, recent, label=f"{label}: {steps:,} steps")
        print(f"  {label}: {steps:,} steps")
    for number in range(1, KILLS + 1):
        axes.axvline(
            number * INTERVAL, color="grey", linestyle=":", label="SIGKILL" * (number == 1)
        )
    axes.set(xlabel="seconds", ylabel="loss, mean of 100 steps", yscale="log")
    axes.legend(framealpha=1, edgecolor="white")
    figure.savefig(ROOT / "docs/loss.svg", metadata={"Date": None, "Creator": None})
