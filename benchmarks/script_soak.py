"""100 seeded faults for each script on 3 ranks, and for the plain one on NCCL or its stand-in."""

import contextlib
import os
import time

from tests.gpu import machine
from tests.gpu.jobs import script_spec
from tests.harness import chaos, scripts
from tests.harness.local import Run, same_bits

FAULTS, SPACING = 100, 3
STEPS = FAULTS * SPACING + 10
# The Trainer evaluates at every fifth step, and the others at every tenth.
LENGTH = {"EPOCHS": str(STEPS // 10), "STEPS": str(STEPS)}


def finished(folder, spec, env):
    with contextlib.closing(Run(folder, spec | {"backoffLimit": FAULTS}, env=env | LENGTH)) as run:
        return run.finish(timeout=3600)


def soak(folder, name, spec, env):
    seed, log, began = int(os.environ.get("SEED", 1)), folder / "faults", time.monotonic()
    disturbed = finished(
        folder / "disturbed", spec, env | chaos.arm(log, scripts.plan(seed, FAULTS, SPACING))
    )
    seconds, status = time.monotonic() - began, disturbed.status
    same = same_bits(disturbed.weights(), finished(folder / "uninterrupted", spec, env).weights())
    redone = chaos.redone(log)
    print(
        f"  {name}, seed {seed}: {chaos.fired(log)} faults, {status['failures']} incidents in"
        f" {seconds:.0f} s; same bits: {same}; steps redone: {len(redone)};"
        f" reported as lost: {status['stepsLost']}",
        flush=True,
    )
    if not same or redone or status["stepsLost"]:
        raise SystemExit(disturbed.log)


def main(folder):
    for name in ("plain.py", "gan.py", "sharded.py", "lit.py", "hugging_face.py"):
        soak(folder / name, name, scripts.spec(name), {})
    print(f"  {machine.description()}")
    soak(folder / "nccl", "plain.py on NCCL", script_spec("plain.py"), machine.environment())
