"""Faults on NCCL, with the real agents. Each run must equal an uninterrupted one, bit for bit."""

import re

import pytest

from tests.gpu import machine
from tests.gpu.jobs import events, gpu_spec
from tests.harness import chaos
from tests.harness.chaos import fault
from tests.harness.local import same_bits

RANKS = machine.RANKS


def lost_nothing(run, reference, faults, *, replaced):
    assert same_bits(run.weights(), reference.weights())
    assert "resuming" not in run.log
    assert chaos.redone(faults) == []
    assert len(set(events(faults, "formed"))) == RANKS + replaced


def test_a_job_names_its_device_driver_nccl_version_and_transport(uninterrupted):
    line = (
        r"GPU: .+ GiB\), driver \S+, (CUDA|ROCm) \S+, NCCL \d+\.\d+\.\d+, transport (NET|P2P|SHM)"
    )
    assert re.search(line, uninterrupted().log)


def test_a_job_that_cannot_use_its_gpus_fails_and_says_why(start):
    spec = gpu_spec() | machine.placement(1)
    run = start(spec, env={"CUDA_VISIBLE_DEVICES": "99"})
    assert run.process.wait(120) in (1, 2)  # by whether the build or the machine is at fault
    assert "the job asks for GPUs, but " in run.log and "Traceback" not in run.log
    assert not (run.output / "history.jsonl").exists()


@pytest.mark.parametrize(
    "fields",
    [{}, pytest.param({"precision": "fp16"}, marks=pytest.mark.soak)],
    ids=["bf16", "fp16"],
)
def test_kills_in_a_step_an_evaluation_and_a_save(with_faults, uninterrupted, faults, fields):
    planned = [
        fault(1, "forward", "kill", 1),
        fault(3, "backward", "kill", 0),
        fault(7, "validation", "kill", 2),
        fault(10, "saving", "kill", None, delay=0.01),
    ]
    run = with_faults(planned, **fields)
    lost_nothing(run, uninterrupted(**fields), faults, replaced=4)
    assert run.status["failures"] == 4


def test_by_default_the_ranks_hand_over_and_abort_nothing(with_faults, uninterrupted, faults):
    planned = [fault(3, "backward", "kill", 1), fault(9, "forward", "raise", 0)]
    run = with_faults(planned, recovery="live")
    lost_nothing(run, uninterrupted(), faults, replaced=2 * RANKS)
    # Only the last processes abort, as they exit.
    assert set(events(faults, "aborted")) <= set(events(faults, "formed")[-RANKS:])
    assert run.status["lastRecovery"]["way"] == "handover"


@pytest.mark.soak
def test_a_kill_in_a_compiled_model(with_faults, uninterrupted, faults):
    reference = uninterrupted(compile=True)
    run = with_faults([fault(3, "forward", "kill", 1)], compile=True)
    lost_nothing(run, reference, faults, replaced=1)


@pytest.mark.soak
def test_kills_while_the_group_forms(with_faults, uninterrupted, faults):
    # Without rank 0 the others wait for NCCL's id. Without another, they wait in NCCL.
    planned = [
        fault(2, "forward", "raise", 1),
        fault(0, "forming", "stop", 0, after=0),
        fault(6, "forward", "raise", 1),
        fault(0, "forming", "kill", 2, after=2),
    ]
    run = with_faults(planned, {"hangTimeoutSeconds": 20})
    lost_nothing(run, uninterrupted(), faults, replaced=2)


def test_kills_in_the_middle_of_a_transfer(with_faults, uninterrupted, faults):
    planned = [
        fault(2, "forward", "kill", 1),
        fault(0, "receiving", "kill", 1, after=0),
        fault(8, "forward", "kill", 2),
        fault(0, "sending", "kill", None, after=2),
    ]
    lost_nothing(with_faults(planned), uninterrupted(), faults, replaced=4)


def test_a_rank_that_raises_aborts_only_once_the_others_know(with_faults, uninterrupted, faults):
    run = with_faults([fault(3, "forward", "raise", 1, unnoticed=2)])
    lost_nothing(run, uninterrupted(), faults, replaced=0)


def test_torchs_watchdog_does_not_hold_up_the_survivors(with_faults, uninterrupted, faults):
    # Rank 0 starts a collective after its watchdog has seen the death, and before it is told.
    planned = [
        fault(3, "backward", "sleep", 0, seconds=1.5),
        fault(3, "forward", "kill", 1, unnoticed=3),
    ]
    run = with_faults(planned, {"hangTimeoutSeconds": 20})
    lost_nothing(run, uninterrupted(), faults, replaced=1)


def test_a_process_whose_abort_blocks_hands_over_the_only_copy(with_faults, uninterrupted, faults):
    others = list(range(1, RANKS))  # which are also their faults' numbers
    kills = [fault(3, "backward", "kill", rank, together=others) for rank in others]
    run = with_faults([fault(1, "forward", "block abort", 0), *kills])
    lost_nothing(run, uninterrupted(), faults, replaced=RANKS)
    assert (run.status["failures"], run.status["lastRecovery"]["way"]) == (1, "handover")


def test_a_process_with_a_broken_context_is_not_used_again(with_faults, uninterrupted, faults):
    run = with_faults([fault(3, "forward", "raise", 1), fault(3, "leaving", "break context", 1)])
    lost_nothing(run, uninterrupted(), faults, replaced=1)
    assert len(events(faults, "formed")) == 2 * RANKS
    assert "CUDA error" in run.status["lastFailure"]["message"]


@pytest.mark.soak
def test_checkpoint_recovery_aborts_nothing_and_uses_no_process_twice(
    with_faults, uninterrupted, faults
):
    planned = [fault(7, "forward", "raise", 1), fault(12, "backward", "kill", 2)]
    run = with_faults(planned, recovery="checkpoint")
    assert same_bits(run.weights(), uninterrupted().weights())
    assert events(faults, "aborted") == []
    assert len(events(faults, "formed")) == len(set(events(faults, "formed"))) == 3 * RANKS


@pytest.mark.parametrize("recovery", ["live", pytest.param("inPlace", marks=pytest.mark.soak)])
def test_sigterm_saves_the_last_step(start, faults, recovery):
    spec = gpu_spec(steps=10**6, recovery=recovery, checkpoint={"everySteps": 10**6})
    run = start(spec, env=machine.environment() | chaos.arm(faults))
    run.wait_for_step(2)
    run.process.terminate()
    run.finish(130)
    (saved,) = run.output.glob("checkpoints/*/manifest.json")
    last = max(step for _, step, _ in chaos.commits(faults))
    assert saved.parent.name.startswith(f"step-{last:09}")
    assert bool(events(faults, "aborted")) == (recovery == "inPlace")


@pytest.mark.soak
@pytest.mark.parametrize(
    "fields",
    [
        {
            "params": {"sharded": True},
            "syncBatchNorm": True,
            "optimizer": {"name": "lamb", "lr": 0.01},
        },
        {"strategy": {"name": "bmuf", "syncEverySteps": 4}},
    ],
    ids=["sharded head", "bmuf"],
)
def test_a_sharded_state_comes_back_from_its_second_copy(with_faults, uninterrupted, fields):
    planned = [fault(8, "forward", "raise", 1), fault(12, "backward", "kill", 0)]
    run = with_faults(planned, **fields)
    assert same_bits(run.weights(), uninterrupted(**fields).weights())
    assert "resuming" not in run.log and run.status["failures"] == 2


def test_a_rank_that_cannot_abort_still_saves_when_the_job_fails(start, faults):
    planned = [fault(1, "forward", "block abort", 0), fault(3, "forward", "exit", 1, code=42)]
    spec = gpu_spec() | {"fatalExitCodes": [42]}
    run = start(spec, env=machine.environment() | chaos.arm(faults, planned)).finish(1)
    assert list(run.output.glob("checkpoints/step-000000003*/manifest.json"))
