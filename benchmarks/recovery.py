"""From SIGKILL of one of 3 ranks to the next finished step, beside `torchrun --max-restarts`."""

import itertools
from statistics import median

from benchmarks import contenders
from benchmarks.launch import spread

KILLS = 6
OURS = contenders.lockstep, contenders.handover
PEERS = contenders.forking_torchrun, contenders.torchrun


def median_step(folder):
    return median(b - a for a, b in itertools.pairwise(contenders.step_times(folder)))


def measure(contender, folder, megabytes):
    """The median recovery, and the median step."""
    times = []
    with contender(folder, megabytes):
        for number in range(KILLS):
            contenders.wait_for_steps(folder, 3)
            times.append(contenders.kill_a_rank(folder, number))
    step = median_step(folder)
    print(f"  {megabytes} MB, {contender.__name__}: {spread(times)} s; a step takes {step:.3f} s")
    return median(times), step


def peers_step(folder, megabytes):
    """Without the save that follows each of its steps above."""
    with contenders.forking_torchrun(folder, megabytes, save_every=10**9):
        contenders.wait_for_steps(folder, 12)
    return median_step(folder)


def main(folder):
    for megabytes in (3, 300):
        found = {
            one: measure(one, folder / f"{one.__name__}-{megabytes}", megabytes)
            for one in (*OURS, *PEERS)
        }
        their_step = peers_step(folder / f"step-{megabytes}", megabytes)
        print(f"  {megabytes} MB: without its save, the peers' step takes {their_step:.3f} s")
        for we, peer in itertools.product(OURS, PEERS):
            (ours, our_step), (theirs, _) = found[we], found[peer]
            print(
                f"  {megabytes} MB, {we.__name__}: {theirs / ours:.1f} times as fast as"
                f" {peer.__name__}, with {(ours - our_step) / (theirs - their_step):.2f} of its"
                " stall beyond the step itself",
                flush=True,
            )
