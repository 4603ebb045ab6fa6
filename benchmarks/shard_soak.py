"""Every kind of fault for every kind of sharded state, on gloo and on NCCL or its stand-in."""

import contextlib
import os

from tests.gpu import machine
from tests.harness import chaos
from tests.harness.local import Run


def finished(folder, spec, env):
    with contextlib.closing(Run(folder, spec, env=env)) as run:
        return run.finish(timeout=1800)


def soak(folder, kind, placement, env):
    seed = int(os.environ.get("SEED", 1))
    planned, steps = chaos.for_shards(seed=seed)
    spec = chaos.spec(steps, deterministic=True, **chaos.SHARDED[kind]) | placement
    disturbed = finished(folder / "disturbed", spec, env | chaos.arm(folder / "faults", planned))
    uninterrupted = finished(folder / "uninterrupted", spec, env)
    copies_state = kind == "bmuf" or "average" in kind
    chaos.check(disturbed, uninterrupted, folder / "faults", "handover", copies_state=copies_state)
    print(f"  {kind}, seed {seed}: {len(planned)} faults, the same bits, no step lost", flush=True)


def main(folder):
    for kind in chaos.SHARDED:
        soak(folder / kind, kind, {"hangTimeoutSeconds": 4}, {})
    print(f"  {machine.description()}")
    if 0 < len(machine.GPUS) < chaos.RANKS:
        print(
            f"  left out: its faults strike two ranks of one worker, which takes {chaos.RANKS} GPUs"
        )
        return
    env = machine.environment() | {"CUDA_VISIBLE_DEVICES": machine.devices(chaos.RANKS)}
    placement = {"gpusPerWorker": 2, "hangTimeoutSeconds": 20 if machine.GPUS else 4}
    for kind in ("fsdp", "head", "bmuf"):
        soak(folder / f"nccl {kind}", kind, placement, env)
