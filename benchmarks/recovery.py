"""From SIGKILL of one of 3 ranks to the next finished step, beside torchrun and Ray Train."""

import os
from statistics import median

from benchmarks import contenders
from benchmarks.launch import spread

KILLS = int(os.environ.get("KILLS", 6))
OURS = contenders.lockstep, contenders.handover
PEERS = contenders.forking_torchrun, contenders.torchrun, contenders.ray_train


def recovery_seconds(contender, folder, megabytes):
    times = []
    with contender(folder, megabytes):
        for number in range(KILLS):
            contenders.wait_for_steps(folder, 3)
            times.append(contenders.kill_a_rank(folder, number))
    print(f"  {megabytes} MB, {contender.__name__}: {spread(times)} s; the first, {times[0]:.2f} s")
    return median(times)


def main(folder):
    for megabytes in (3, 300):
        found = {
            one: recovery_seconds(one, folder / f"{one.__name__}-{megabytes}", megabytes)
            for one in (*OURS, *PEERS)
        }
        for peer in PEERS:
            ratios = ", ".join(f"{we.__name__} {found[peer] / found[we]:.1f}" for we in OURS)
            print(f"  {megabytes} MB, times as fast as {peer.__name__}: {ratios}", flush=True)
