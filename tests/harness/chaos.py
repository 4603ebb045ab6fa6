"""Seeded plans of faults for `tests.recipes.faulty`, and what a run of one must satisfy."""

import json
import random
from collections import defaultdict

from tests.harness.jobs import train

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
_FOR_WHOEVER_GETS_THERE = ("saving", "sending", "receiving")


def plan(seed, faults):
    """Every kind once, and then every kind again, until there are that many faults."""
    generator, chosen, step = random.Random(seed), [], 0
    while len(chosen) < faults:
        for kind in generator.sample(KINDS, len(KINDS)):
            if len(chosen) >= faults:
                break
            step += SPACING
            for (when, how), rank in zip(kind, generator.sample(range(RANKS), 2), strict=False):
                whom = None if when in _FOR_WHOEVER_GETS_THERE else rank
                delay = generator.uniform(0, 0.02)
                chosen.append(
                    {"step": step, "when": when, "how": how, "rank": whom, "delay": delay}
                )
    steps = step + 2 * SPACING
    return [*chosen, {"step": steps, "when": "finish", "how": "kill", "rank": None}], steps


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


def commits(folder):
    """The process, step and time of every commit, in order."""
    path = folder / "commits"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(pid), int(step), float(at)) for pid, step, at in map(str.split, lines)]


def redone(folder):
    """Steps that a process committed although it had already been there."""
    furthest, again = defaultdict(int), []
    for pid, step, _ in commits(folder):
        if step <= furthest[pid]:
            again.append(step)
        furthest[pid] = step
    return again
