"""The seeded faults of `tests/recovery/test_chaos.py`, on NCCL."""

import pytest

from tests.gpu import machine
from tests.harness import chaos


def with_and_without(start, faults, planned, steps, **fields):
    spec = chaos.spec(steps, deterministic=True, **fields) | machine.placement(chaos.RANKS)
    # A new process needs seconds for its first step on a real GPU.
    spec |= {"processesPerWorker": None, "hangTimeoutSeconds": 20 if machine.GPUS else 3}
    env = machine.environment() | {"CUDA_VISIBLE_DEVICES": machine.devices(chaos.RANKS)}
    if 0 < len(machine.GPUS) < chaos.RANKS:
        env |= machine.OVER_SOCKETS
    uninterrupted = start(spec, env=env).finish()
    disturbed = start(spec, env=env | chaos.arm(faults, planned)).finish(timeout=900)
    return disturbed, uninterrupted


@pytest.mark.soak
@pytest.mark.parametrize("recovery", ["inPlace", "handover"])
def test_every_kind_of_fault_leaves_the_weights_of_an_uninterrupted_run(start, faults, recovery):
    runs = with_and_without(start, faults, *chaos.every_kind(recovery), recovery=recovery)
    chaos.check(*runs, faults, recovery)


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("head", marks=pytest.mark.soak)])
def test_a_state_that_is_copied_by_its_gradients_loses_no_step(start, faults, kind):
    plan = chaos.for_shards(chaos.FEW[:2])
    runs = with_and_without(start, faults, *plan, **chaos.SHARDED[kind])
    chaos.check(*runs, faults, "handover")
