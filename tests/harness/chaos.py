"""Seeded plans of faults for `tests.recipes.faulty`, and what a run of one must satisfy."""

import json
import random
from collections import defaultdict
from typing import NamedTuple

from tests.harness.jobs import train
from tests.harness.local import same_bits

RANKS = 4
SPACING = 10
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
# Losing a rank and the holder of its second copy at once is not covered, so pairs share a worker.
OF_SHARDS = [
    *(kind for kind in KINDS if len(kind) == 1),
    [("forward", "kill"), ("forward", "kill")],
    [("soon", "kill"), ("soon", "kill")],
    [("forward", "kill"), ("receiving", "kill")],
]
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


def plan(seed, faults, kinds=KINDS, *, neighbours=False):
    """Every kind once, and then every kind again, until there are that many faults."""
    generator, chosen, step = random.Random(seed), [], 0
    while len(chosen) < faults:
        for kind in generator.sample(kinds, len(kinds)):
            if len(chosen) >= faults:
                break
            step += SPACING
            ranks = generator.sample(range(RANKS), 2)
            ranks = [ranks[0], ranks[0] ^ 1] if neighbours else ranks
            for (when, how), rank in zip(kind, ranks, strict=False):
                whom = None if when in _FOR_WHOEVER_GETS_THERE else rank
                delay = generator.uniform(0, 0.02)
                chosen.append(
                    {"step": step, "when": when, "how": how, "rank": whom, "delay": delay}
                )
    steps = step + 2 * SPACING
    return [*chosen, {"step": steps, "when": "finish", "how": "kill", "rank": None}], steps


def every_kind(recovery, seed=0):
    kinds = KINDS + IN_HAND_OVER * (recovery == "handover")
    return plan(seed, sum(map(len, kinds)), kinds)


def for_shards(kinds=OF_SHARDS, seed=0):
    return plan(seed, sum(map(len, kinds)), kinds, neighbours=True)


def check(disturbed, uninterrupted, folder, recovery, *, copies_state=False):
    def evaluations(run):
        return [entry for entry in run.history() if "validationSamples" in entry]

    assert fired(folder) == len(json.loads((folder / "faults.json").read_text())), disturbed.log
    assert same_bits(disturbed.weights(), uninterrupted.weights())
    assert same_bits(disturbed.weights("best.pt"), uninterrupted.weights("best.pt"))
    # Where the whole state is copied, a step is finished only with that copy, after `on_step`.
    again = set(redone(folder))
    assert not any(step + 1 in again for step in again) if copies_state else not again
    assert disturbed.status["stepsLost"] == 0
    assert "resuming" not in disturbed.log
    assert evaluations(disturbed) == evaluations(uninterrupted)
    assert ("recovered in place" in disturbed.log) == (recovery == "inPlace")
    assert "recovered by hand-over" in disturbed.log  # in either case, after a hang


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
