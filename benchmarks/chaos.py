"""Every kind of fault for each sharded recipe, and 100 faults for each script."""

import contextlib
import itertools
import os

from tests.harness import chaos
from tests.harness.clients import Script, ordeal, sharded_loop
from tests.harness.local import Run

FAULTS, SPACING = 100, 3
STEPS = FAULTS * SPACING + 10
LENGTH = {"EPOCHS": str(STEPS // 10), "STEPS": str(STEPS)}
SCRIPTS = "plain.py", "gan.py", "sharded.py", "lit.py", "hugging_face.py"


def soak(folder, client, faults, spec, env=None):
    numbers = itertools.count()
    with contextlib.ExitStack() as runs:

        def start(spec, env):
            run = Run(folder / str(next(numbers)), spec | {"backoffLimit": FAULTS}, env=env)
            return runs.enter_context(contextlib.closing(run))

        status = ordeal(start, folder, client, faults, spec, env).status
    print(
        f"  {folder.name}: {len(faults)} faults, {status['failures']} incidents, the same bits,"
        f" {status['stepsLost']} steps lost",
        flush=True,
    )


def main(folder):
    seed = int(os.environ.get("SEED", 1))
    os.environ.update(LENGTH)
    for name in chaos.SHARDED:
        client = sharded_loop(name, chaos.KINDS, workers=2)
        soak(folder / name, client, *client.plan(seed))
    for name in SCRIPTS:
        client = Script(name, is_sharded=name == "sharded.py")
        soak(folder / name, client, *client.plan(seed, FAULTS, SPACING))
