"""From SIGKILL of one of 3 ranks to the next finished step, beside `torchrun --max-restarts`."""

from statistics import median

from benchmarks import contenders
from tests.harness.chaos import commits

KILLS = 6


def measure(contender, folder, megabytes):
    times = []
    with contender(folder, megabytes):
        for number in range(KILLS):
            contenders.wait_for_steps(folder, 3)
            times.append(contenders.kill_a_rank(folder, number))
    ends = {step: at for _, step, at in commits(folder)}
    step = median(ends[n + 1] - ends[n] for n in ends if n + 1 in ends)
    print(
        f"  {megabytes} MB, {contender.__name__}: median {median(times):.2f} s,"
        f" {min(times):.2f} to {max(times):.2f} s; an ordinary step takes {step:.3f} s"
    )
    return median(times)


def main(folder):
    for megabytes in (3, 300):
        ours = measure(contenders.lockstep, folder / f"ours-{megabytes}", megabytes)
        handed = measure(contenders.handover, folder / f"handed-{megabytes}", megabytes)
        theirs = measure(contenders.torchrun, folder / f"theirs-{megabytes}", megabytes)
        print(
            f"  {megabytes} MB: in place {theirs / ours:.1f} times faster,"
            f" by hand-over {theirs / handed:.1f} times"
        )
