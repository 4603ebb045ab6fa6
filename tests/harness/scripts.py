"""Jobs that run the scripts of `tests/scripts` in place, and seeded faults for them."""

import json
import random
import textwrap

from tests.harness import chaos
from tests.harness.chaos import fault
from tests.harness.local import same_bits
from tests.harness.tools import ROOT

SCRIPTS = ROOT / "tests/scripts"
RANKS = 3
KINDS = [
    ("forward", "kill"),
    ("update", "kill"),
    ("commit", "kill"),
    ("epoch", "kill"),
    ("soon", "kill"),
    ("forward", "raise"),
    ("update", "raise"),
    ("commit", "raise"),
]


def spec(name, *arguments, workers=RANKS, launcher="python", **fields):
    return {
        "restartStrategy": "InPlace",
        "workers": workers,
        "processesPerWorker": RANKS // workers,
        "backoffLimit": 20,
        "command": [*launcher.split(), str(SCRIPTS / name), *arguments],
        "env": [{"name": "WEIGHTS", "value": "$(LOCKSTEP_RUN_DIR)/model.pt"}],
    } | fields


def inline(text, *launcher, **fields):
    """A job around a few lines of Python."""
    files = {"train.py": textwrap.dedent(text)} | fields.pop("files", {})
    command = list(launcher) or ["python", "train.py"]
    return {"restartStrategy": "InPlace", "command": command, "files": files} | fields


def plan(seed, count, spacing, kinds=KINDS):
    """Every kind in turn, on random ranks, from step 3. The last is after training, on rank 0."""
    generator, chosen = random.Random(seed), []
    while len(chosen) < count - 1:
        chosen += generator.sample(kinds, len(kinds))
    faults = [
        fault(3 + number * spacing, *kind, generator.randrange(RANKS))
        | {"delay": generator.uniform(0, 0.01)}
        for number, kind in enumerate(chosen[: count - 1])
    ]
    return [*faults, fault(0, "end", "kill", 0)]


def check(disturbed, expected, folder):
    assert chaos.fired(folder) == len(json.loads((folder / "faults.json").read_text()))
    assert same_bits(disturbed.weights(), expected), disturbed.log
    assert chaos.redone(folder) == []
    assert (disturbed.status["stepsLost"], disturbed.status["disruptions"]) == (0, 0)
    assert "warning: " not in disturbed.log and "restarts are cold" not in disturbed.log
