"""A recovery, a checkpoint and memory with gigabytes of state, beside one transfer and stock DDP.

GIBIBYTES="1 4" chooses the sizes, and KILLS=3 how many samples there are of each figure.
"""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import time
from statistics import median

from benchmarks import contenders, launch
from benchmarks.launch import spread
from tests.harness import large
from tests.harness.chaos import commits
from tests.harness.local import Run

RANKS = 2
KILLS = int(os.environ.get("KILLS", 3))
# From one process's tensor into another's new one, with the ranks' own allocator. A virtual machine
# may give idle memory back to its host, and is then slow to use it again. So the first transfer
# comes after a rest, and the others go into the memory that the one before has just freed.
TRANSFER = """
import os, socket, sys, time, torch
nbytes, server = int(sys.argv[1]), socket.create_server(("127.0.0.1", 0))
if os.fork() == 0:
    state = torch.ones(nbytes, dtype=torch.uint8).numpy()
    with socket.create_connection(server.getsockname()) as receiver:
        while receiver.recv(1):
            receiver.sendall(state)
    os._exit(0)
sender = server.accept()[0]
time.sleep(5)
for _ in range(3):
    began = time.monotonic()
    sender.send(b"?")
    left = memoryview(torch.empty(nbytes, dtype=torch.uint8).numpy())
    while left:
        left = left[sender.recv_into(left, min(len(left), 2**30), socket.MSG_WAITALL) :]
    print(time.monotonic() - began)
    del left
"""


def transfer_seconds(folder, mebibytes):
    command = sys.executable, "-c", TRANSFER, str(mebibytes * 2**20)
    return list(
        map(float, subprocess.check_output(command, env=launch.environment(folder)).split())
    )


def kill_ranks(folder):
    times = []
    for number in range(KILLS):
        contenders.wait_for_steps(folder, 2, RANKS)
        times.append(contenders.kill_a_rank(folder, number, RANKS))
    return times


def first_peak(folder):
    """Of the first processes."""
    return max(max(peaks) for peaks in list(large.logged(folder, "peaks").values())[:RANKS])


def under_torchrun(folder, mebibytes):
    """The script's own start and step, from its first line in a restart that loads nothing."""
    arguments = "--max-restarts=100", *launch.FORK, large.SOURCE, mebibytes, 10**9
    with launch.torchrun(folder, RANKS, *arguments):
        kill_ranks(folder)
    began, steps = large.logged(folder, "starts"), large.logged(folder, "commits")
    return [times[0] - began[pid][0] for pid, times in steps.items()][RANKS:], first_peak(folder)


@contextlib.contextmanager
def running(folder, kind, mebibytes, **options):
    spec = large.spec(kind, mebibytes, python=sys.executable, **options) | {"backoffLimit": 99}
    with contextlib.closing(Run(folder, spec, env={"SHARED": str(folder)})) as run:
        run.wait_for(lambda: commits(folder), "the first step")
        yield run
    print(*(f"    {line}\n" for line in run.log.splitlines() if "copies" in line), sep="", end="")
    shutil.rmtree(run.output)


def checkpoint_stalls(folder, kind, mebibytes):
    """What the step after each checkpoint takes, beyond the median. One rank, so that the agent's
    writing has a core to itself, as it has beside a GPU."""
    saved = set()

    def has_all():
        time.sleep(0.5)
        saved.update(int(path.name[5:14]) for path in run.output.glob("checkpoints/step-*"))
        saved.discard(1)  # the first step is no usual one
        return len(saved) > KILLS and commits(folder)[-1][1] > max(saved) + 1

    with running(folder, kind, mebibytes, save_seconds=mebibytes // 160, workers=1) as run:
        run.wait_for(has_all, "checkpoints", 600)
    times = [0, *contenders.step_times(folder)]
    usual = median(after - before for before, after in itertools.pairwise(times[1:]))
    # A script logs its step before or after the vote, so the copy falls into either of two.
    return [times[step + 1] - times[step - 1] - 2 * usual for step in sorted(saved)], usual


def main(folder):
    for gibibytes in map(float, os.environ.get("GIBIBYTES", "1 4").split()):
        mebibytes, here = int(1024 * gibibytes), folder / str(gibibytes)
        transfers = [transfer_seconds(here, mebibytes)]
        own, stock_peak = under_torchrun(here / "torchrun", mebibytes)
        found = {}
        for kind in large.KINDS:
            with running(here / kind, kind, mebibytes):
                costs = [seconds - median(own) for seconds in kill_ranks(here / kind)]
            transfers.append(transfer_seconds(here, mebibytes))
            found[kind] = costs, *checkpoint_stalls(here / f"{kind}-saving", kind, mebibytes)
        idle = [first for first, *_ in transfers]
        fresh = [seconds for _, *later in transfers for seconds in later]
        print(
            f"  {gibibytes:g} GiB: a transfer takes {spread(fresh)} s, or {spread(idle)} s into"
            f" idle memory; the script's start and step {spread(own)} s;"
            f" stock DDP needs {stock_peak / 2**20:.0f} MiB"
        )
        for kind, (costs, (first, *later), step) in found.items():
            cost, transfer = median(costs), median(fresh)
            print(
                f"    {kind}: a recovery costs {spread(costs)} s more, which is"
                f" {cost / transfer:.2f} transfers, or {cost / median(idle):.2f} into idle memory;"
                f" a checkpoint stalls steps of {step:.2f} s for {spread(later)} s, which is"
                f" {median(later) / transfer:.2f} transfers, and the first for {first:.2f} s;"
                f" {first_peak(here / kind) / stock_peak:.2f} of stock DDP's memory",
                flush=True,
            )
