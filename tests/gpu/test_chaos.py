"""The seeded faults of `tests/recovery/test_chaos.py`, on NCCL."""

import pytest

from tests.gpu import machine
from tests.harness import chaos


@pytest.mark.parametrize("recovery", ["inPlace", "handover"])
def test_every_kind_of_fault_leaves_the_weights_of_an_uninterrupted_run(start, faults, recovery):
    planned, steps = chaos.every_kind(recovery)
    spec = chaos.spec(steps, recovery=recovery, deterministic=True) | machine.placement(chaos.RANKS)
    # A new process needs seconds for its first step on a real GPU.
    spec |= {"processesPerWorker": None, "hangTimeoutSeconds": 20 if machine.GPUS else 3}
    env = machine.environment() | {"CUDA_VISIBLE_DEVICES": machine.devices(chaos.RANKS)}
    if 0 < len(machine.GPUS) < chaos.RANKS:
        env |= machine.OVER_SOCKETS
    uninterrupted = start(spec, env=env).finish()
    disturbed = start(spec, env=env | chaos.arm(faults, planned)).finish(timeout=900)
    chaos.check(disturbed, uninterrupted, faults, recovery)
