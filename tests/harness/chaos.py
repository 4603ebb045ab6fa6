"""Seeded plans of faults, the job of `tests.recipes.faulty`, and the logs that faults leave."""

import json
import random
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.harness.jobs import train

RANKS = 4
# Each is a list of (when, how); the ranks are drawn at random, and differ within one.
KINDS = [
    [("forward", "kill")],
    [("backward", "raise")],
    [("commit", "kill")],
    [("validation", "kill")],
    [("saving", "kill")],
    [("forward", "kill"), ("forward", "kill")],
    [("forward", "stop")],
    [("backward", "kill"), ("sending", "kill")],
    [("forward", "kill"), ("receiving", "kill")],
    [("validation", "raise")],
    [("commit", "raise")],
    [("soon", "kill")],
    [("soon", "kill"), ("soon", "kill")],
    [("soon", "stop")],
    [("forward", "kill"), ("receiving", "stop")],
]
IN_HAND_OVER = [
    [("forward", "kill"), ("handing over", "kill")],
    [("soon", "kill"), ("handing over", "stop")],
]
IN_A_SCRIPT = [
    *([(when, "kill")] for when in ("forward", "update", "commit", "epoch", "soon")),
    *([(when, "raise")] for when in ("forward", "update", "commit")),
]
KILLS = [[(when, "kill")] for when in ("forward", "update", "commit", "soon")]
FEW = [[("commit", "kill")], [("soon", "kill")], [("validation", "kill")], [("backward", "raise")]]
_TRANSFORMER = {
    "recipe": "tests.recipes.transformer:build",
    "params": {"layers": 1, "dropout": 0.1, "meta": True},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "clipGradNorm": 1,
}
# Checkpoints come every five steps, so nearly all fall within a block.
BMUF = {"name": "bmuf", "syncEverySteps": 7, "warmupSteps": 3, "nesterov": True}
SHARDED = {
    "fsdp": _TRANSFORMER | {"strategy": {"name": "fsdp"}},
    "head": {"params": {"sharded": True, "average": False}},
    "bmuf": {"strategy": BMUF},
    "fsdp with an average": {"strategy": {"name": "fsdp"}},
    "head with an average": {"params": {"sharded": True}},
    "hybrid": _TRANSFORMER | {"strategy": {"name": "fsdp", "shardRanks": 2}},
}
_FOR_WHOEVER_GETS_THERE = ("saving", "sending", "receiving", "handing over")


def fault(step, when, how, rank, **more):
    return {"step": step, "when": when, "how": how, "rank": rank, **more}


def plan(seed, kinds, ranks, first, spacing, count=None, longest_delay=0.01):
    """Every kind once, or again and again until there are `count` faults."""
    generator, chosen, step = random.Random(seed), [], first
    count = count or sum(map(len, kinds))
    while len(chosen) < count:
        for kind in generator.sample(kinds, len(kinds)):
            if len(chosen) >= count:
                break
            for (when, how), rank in zip(kind, generator.sample(range(ranks), 2), strict=False):
                whom = None if when in _FOR_WHOEVER_GETS_THERE else rank
                delay = generator.uniform(0, longest_delay)
                chosen.append(fault(step, when, how, whom, delay=delay))
            step += spacing
    return chosen


def spec(steps, *, workers=2, ranks=RANKS, **fields):
    settings = {
        "recipe": "tests.recipes.faulty:build",
        "steps": steps,
        "batchSize": 50,
        "schedule": {"name": "cosine", "warmupSteps": 15},
        "evaluate": {"everySteps": 5},
        "checkpoint": {"everySteps": 5},
    }
    return {
        "workers": workers,
        "processesPerWorker": ranks // workers,
        "backoffLimit": 20,
        "hangTimeoutSeconds": 2,
        "train": train(**settings | fields),
    }


def arm(folder, faults=()):
    """The environment with which the recipe finds these faults, and logs its commits."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "faults.json").write_text(json.dumps(list(faults)))
    return {"FAULTS": str(folder)}


def fired(folder):
    return len(list(folder.glob("fired-*")))


class Entry(NamedTuple):
    pid: int
    step: int
    at: float
    rank: int = 0


def logged(folder, name):
    path = folder / name
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [
        Entry(int(p), int(s), float(at), *map(int, r)) for p, s, at, *r in map(str.split, lines)
    ]


def commits(folder):
    """The process, step and time of every commit, in order."""
    return [entry[:3] for entry in logged(folder, "commits")]


def redone(folder):
    """Steps that a rank committed twice, in the same process or in a later one.

    But for a rank's last step before it was struck: no other rank may have got that far.
    """
    events = [(entry, "commit") for entry in logged(folder, "commits")]
    events += [(entry, "struck") for entry in logged(folder, "struck")]
    furthest, excused, again = defaultdict(int), set(), []
    for (_, step, _, rank), kind in sorted(events, key=lambda event: event[0].at):
        if kind == "struck":
            excused.add(rank)
            continue
        if step <= furthest[rank] - (rank in excused):
            again.append(step)
        furthest[rank] = step
        excused.discard(rank)
    return again


def most_redone(folder):
    """The most steps that any one process committed after a predecessor of its rank had."""
    furthest, again = defaultdict(int), Counter()
    for pid, step, _, rank in sorted(logged(folder, "commits"), key=lambda entry: entry.at):
        again[pid] += step <= furthest[rank]
        furthest[rank] = max(furthest[rank], step)
    return max(again.values())
