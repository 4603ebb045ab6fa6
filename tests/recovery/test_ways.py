"""Each way through a fault falls back to the next, and says which it was."""

import re

import pytest

from tests.harness import chaos
from tests.harness.local import same_bits

PHASES = ["detect", "stop", "restart", "restore", "firstStep"]


def spec(ranks=2, steps=20, **fields):
    return chaos.spec(steps, workers=1, ranks=ranks, **fields) | {"hangTimeoutSeconds": 0}


def fault(when, how, rank, step=13, **more):
    return {"step": step, "when": when, "how": how, "rank": rank, **more}


@pytest.mark.parametrize(
    ("recovery", "step", "lost"), [("inPlace", 13, 0), ("handover", 13, 0), ("checkpoint", 10, 3)]
)
def test_status_log_and_metrics_say_how_a_recovery_went(start, tmp_path, recovery, step, lost):
    faults = [fault("forward", "await checkpoint", 1, saved=10), fault("forward", "kill", 1)]
    run = start(spec(steps=10**6, recovery=recovery), env=chaos.arm(tmp_path / "faults", faults))
    report = run.wait_for(lambda: run.report().get("lastRecovery"), "the recovery")
    assert (report["way"], report["step"], report["stepsLost"]) == (recovery, step, lost)
    assert list(report["phaseSeconds"]) == PHASES
    assert sum(report["phaseSeconds"].values()) == pytest.approx(report["seconds"], abs=0.01)
    assert report["phaseSeconds"]["restart"] > 0

    metrics = run.metrics()
    assert metrics.value("lockstep_recoveries_by_way_total", way=recovery) == 1
    assert sum(metrics.values("lockstep_recoveries_by_way_total")) == 1
    assert metrics.value("lockstep_last_recovery_steps_lost", way=recovery) == lost
    assert metrics.values("lockstep_last_recovery_phase_seconds") == list(
        report["phaseSeconds"].values()
    )
    line = rf"recovered .* at step {step} in .* s \(detect .*first step .*\), {lost} steps lost"
    run.wait_for(lambda: re.search(line, run.log), "the line in the log")
    run.process.terminate()
    assert run.finish(130).status["lastRecovery"] == report


@pytest.mark.parametrize("recovery", [pytest.param("inPlace", marks=pytest.mark.soak), "handover"])
def test_a_survivor_that_is_stuck_for_good_with_the_only_copy_loses_no_step(
    start, tmp_path, recovery
):
    # After the forward pass, which has already changed its batch-norm statistics.
    faults = [fault("backward", "get stuck", 0), fault("backward", "kill", 1)]
    uninterrupted = start(spec())
    run = start(spec(recovery=recovery), env=chaos.arm(tmp_path / "faults", faults)).finish()
    assert same_bits(run.weights("model.pt"), uninterrupted.finish().weights("model.pt"))
    assert chaos.redone(tmp_path / "faults") == [] and "resuming" not in run.log
    assert {"way": "handover", "step": 13, "stepsLost": 0}.items() <= run.status[
        "lastRecovery"
    ].items()
    assert run.status["failures"] == 1


def test_a_hung_rank_with_the_only_copy_is_blamed_and_loses_no_step(start, tmp_path):
    faults = [fault("forward", "sleep", 0, seconds=600)]
    job = spec(ranks=1) | {"hangTimeoutSeconds": 3}
    run = start(job, env=chaos.arm(tmp_path / "faults", faults)).finish()
    assert run.status["lastFailure"]["reason"] == "Hang"
    assert chaos.redone(tmp_path / "faults") == [] and "resuming" not in run.log


def test_a_hand_over_that_fails_falls_back_to_the_checkpoint(start, tmp_path):
    faults = [
        fault("forward", "await checkpoint", 1, saved=10),
        fault("forward", "kill", 1),
        fault("handing over", "kill", 0),
    ]
    uninterrupted = start(spec())
    run = start(spec(recovery="handover"), env=chaos.arm(tmp_path / "faults", faults)).finish()
    assert same_bits(run.weights(), uninterrupted.finish().weights())
    recovery = run.status["lastRecovery"]
    assert (recovery["way"], recovery["step"], recovery["stepsLost"]) == ("checkpoint", 10, 3)


def test_a_job_that_fails_during_a_hand_over_still_saves_its_last_step(start, tmp_path):
    faults = [fault("forward", "kill", 1), fault("receiving", "exit", 1, step=0, code=42)]
    job = spec(recovery="handover", checkpoint={"everySteps": 100}) | {"fatalExitCodes": [42]}
    run = start(job, env=chaos.arm(tmp_path / "faults", faults)).finish(1)
    assert list(run.output.glob("checkpoints/step-000000013*/manifest.json"))
