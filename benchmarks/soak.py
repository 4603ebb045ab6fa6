"""300 seeded faults of every kind on 4 ranks: the bits, the stalls, and what the processes hold."""

import contextlib
import itertools
import os
import time
from statistics import median

import psutil

from tests.harness import chaos
from tests.harness.local import Run, same_bits

FAULTS, SPACING = 300, 10


def holdings(run):
    """Of the agents, and of the ranks."""
    groups = list(run.agents().values()), [rank for w in (0, 1) for rank in run.ranks(w)]
    if len(groups[1]) != chaos.RANKS:
        raise psutil.Error
    return [
        sum(map(measure, group))
        for group in groups
        for measure in (
            lambda p: p.memory_info().rss / 1e6,
            psutil.Process.num_threads,
            psutil.Process.num_fds,
        )
    ]


def main(folder):
    seed = int(os.environ.get("SEED", 1))
    faults = chaos.plan(seed, chaos.KINDS, chaos.RANKS, SPACING, SPACING, FAULTS)
    steps = faults[-1]["step"] + 2 * SPACING
    log, samples = folder / "faults", []
    with contextlib.closing(
        Run(folder / "disturbed", chaos.spec(steps), env=chaos.arm(log, faults))
    ) as disturbed:
        while disturbed.process.poll() is None:
            time.sleep(0.5)
            with contextlib.suppress(psutil.Error):
                samples += [holdings(disturbed)] if chaos.fired(log) >= 20 else []
        disturbed.finish()
    with contextlib.closing(Run(folder / "uninterrupted", chaos.spec(steps))) as uninterrupted:
        uninterrupted.finish()

    same, redone = same_bits(disturbed.weights(), uninterrupted.weights()), chaos.redone(log)
    print(f"  seed {seed}: {chaos.fired(log)} faults, {disturbed.status['failures']} incidents")
    print(
        f"  same bits: {same}; steps redone: {len(redone)};"
        f" from disk: {'resuming' in disturbed.log}"
    )
    ends = {step: at for _, step, at in reversed(chaos.commits(log))}
    gaps = {step: ends[step] - ends[before] for before, step in itertools.pairwise(sorted(ends))}
    stopped = {fault["step"] for fault in faults if fault["how"] == "stop"}
    for name, wanted in (
        ("kills and exceptions", False),
        ("SIGSTOP, with a 2 s hang timeout", True),
    ):
        starts = {fault["step"] for fault in faults if (fault["step"] in stopped) == wanted}
        worst = [max(gaps.get(step + n, 0) for n in range(SPACING)) for step in starts]
        print(f"  stall at {name}: median {median(worst):.2f} s, worst {max(worst):.2f} s")
    quarter = len(samples) // 4
    names = [
        f"{who} {what}"
        for who in ("agents'", "ranks'")
        for what in ("MB", "threads", "descriptors")
    ]
    for name, values in zip(names, zip(*samples, strict=True), strict=True):
        first, last = median(values[:quarter]), median(values[-quarter:])
        print(f"  {name}, first and last quarter: {first:.0f}, {last:.0f}")
    if not same or redone:
        raise SystemExit(disturbed.log)
