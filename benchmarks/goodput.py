"""A step, and the time left for training with a kill every 10 s, beside torchft and torchrun."""

import functools
import itertools
import time
from statistics import median

from benchmarks import contenders
from benchmarks.launch import spread

KILLS, INTERVAL = 9, 10
CALM_ROUNDS = 6
CONTENDERS = {
    "Lockstep": contenders.lockstep,
    "torchft": contenders.torchft,
    "forking torchrun": functools.partial(contenders.forking_torchrun, save_every=20),
    "torchrun": functools.partial(contenders.torchrun, save_every=20),
}


def pauses(times, start, end):
    """Between two new steps, whichever ranks took them: torchft trains on with the survivors."""
    return [b - a for a, b in itertools.pairwise(times) if start < b <= end]


def measure(name, folder):
    with CONTENDERS[name](folder, 3) as run:
        contenders.wait_for_steps(folder, 300)
        calm, kills, rejoins = time.monotonic(), [], []
        time.sleep(INTERVAL)
        for number in range(KILLS):
            kills.append(time.monotonic())
            rejoins.append(contenders.kill_a_rank(folder, number))
            time.sleep(max(kills[0] + (number + 1) * INTERVAL - time.monotonic(), 0.5))
        ended = time.monotonic()
        reported = run and run.metrics().value("lockstep_goodput_ratio")
    times = contenders.step_times(folder)
    step = median(pauses(times, calm, kills[0]))
    stalls = [max(pauses(times, *span)) - step for span in itertools.pairwise([*kills, ended])]
    print(
        f"  {name}: a step takes {step * 1000:.1f} ms; a kill stalls it for {spread(stalls)} s;"
        f" the replacement trains after {spread(rejoins)} s\n"
        f"    {1 - sum(stalls) / (ended - kills[0]):.1%} of the time outside those stalls;"
        f" {len(pauses(times, kills[0], ended)) / (ended - kills[0]):.1f} steps a second"
        + (f"; lockstep_goodput_ratio {reported:.1%}" if run else ""),
        flush=True,
    )


def calm_step(name, folder):
    with CONTENDERS[name](folder, 3):
        contenders.wait_for_steps(folder, 100)
        start = time.monotonic()
        time.sleep(3)
        end = time.monotonic()
    return median(pauses(contenders.step_times(folder), start, end))


def compare_calm_steps(folder):
    """In alternating rounds, since the machine's speed drifts by more than the two differ."""
    ours, theirs = [], []
    for number in range(CALM_ROUNDS):
        ours.append(1000 * calm_step("Lockstep", folder / f"Lockstep {number}"))
        theirs.append(1000 * calm_step("torchft", folder / f"torchft {number}"))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(
        f"  a step with no fault: Lockstep {spread(ours, '.1f')} ms, torchft"
        f" {spread(theirs, '.1f')} ms; Lockstep takes {spread(ratios)} of torchft's time",
        flush=True,
    )


def main(folder):
    compare_calm_steps(folder)
    for name in CONTENDERS:
        measure(name, folder / name)
