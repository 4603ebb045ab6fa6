"""From SIGKILL of one of 3 ranks to the next finished step, beside `torchrun --max-restarts`."""

import functools
import itertools
from statistics import median

from benchmarks import contenders
from benchmarks.launch import spread

KILLS = 6
OURS = contenders.lockstep, contenders.handover
PEERS = contenders.forking_torchrun, contenders.torchrun


def recovery_seconds(contender, folder, megabytes):
    times = []
    with contender(folder, megabytes):
        for number in range(KILLS):
            contenders.wait_for_steps(folder, 3)
            times.append(contenders.kill_a_rank(folder, number))
    print(f"  {megabytes} MB, {contender.__name__}: {spread(times)} s; the first, {times[0]:.2f} s")
    return median(times)


def step_seconds(contender, folder, megabytes):
    """With no kill and no save, since the steps around those are slower."""
    with contender(folder, megabytes):
        contenders.wait_for_steps(folder, 20)
    return median(b - a for a, b in itertools.pairwise(contenders.step_times(folder)))


def main(folder):
    never_saving = functools.partial(contenders.torchrun, save_every=10**9)
    for megabytes in (3, 300):
        found = {
            one: recovery_seconds(one, folder / f"{one.__name__}-{megabytes}", megabytes)
            for one in (*OURS, *PEERS)
        }
        our_step = step_seconds(contenders.lockstep, folder / f"ours-{megabytes}", megabytes)
        their_step = step_seconds(never_saving, folder / f"theirs-{megabytes}", megabytes)
        print(f"  {megabytes} MB: a step takes {our_step:.3f} s, and the peers' {their_step:.3f} s")
        for we, peer in itertools.product(OURS, PEERS):
            beyond = (found[we] - our_step) / (found[peer] - their_step)
            print(
                f"  {megabytes} MB, {we.__name__}: {found[peer] / found[we]:.1f} times as fast as"
                f" {peer.__name__}, with {beyond:.2f} of its stall beyond the step itself",
                flush=True,
            )
