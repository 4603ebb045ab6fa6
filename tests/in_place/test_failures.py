"""Exit codes, hangs and the failure budget of an InPlace job, and what it warns of."""

import pytest

from tests.harness import chaos, scripts
from tests.harness.chaos import fault
from tests.harness.scripts import inline

ONE_FAILS = """
    import os, sys, time
    import lockstep

    lockstep.report(step=1)
    if os.environ["RANK"] != "3":
        time.sleep(1000)
    print("out of data", file=sys.stderr)
"""
FOUR_RANKS = {"workers": 2, "processesPerWorker": 2}


@pytest.mark.parametrize(
    ("line", "reason", "code", "message"),
    [
        ("sys.exit(42)", "Error", 42, "out of data"),
        ("raise KeyError('label')", "Exception", 1, "line 9, in <module>"),
        ("os.kill(os.getpid(), 11)", "Killed", 139, "line 9 in <module>"),
    ],
)
def test_a_failure_has_its_rank_exit_code_and_message(start, line, reason, code, message):
    spec = inline(f"{ONE_FAILS}    {line}", "torchrun", "train.py", backoffLimit=1, **FOUR_RANKS)
    status = start(spec).finish(1).status
    failure = status["lastFailure"]
    assert (status["reason"], status["failures"]) == ("BackoffLimitExceeded", 2)
    assert (failure["worker"], failure["rank"]) == (1, 3)
    assert (failure["reason"], failure["exitCode"]) == (reason, code)
    assert message in failure["message"] and "forkserver" not in failure["message"]


def test_a_fatal_exit_code_ends_the_job_at_once(start):
    spec = inline(f"{ONE_FAILS}    sys.exit(42)", fatalExitCodes=[42], **FOUR_RANKS)
    run = start(spec).finish(1)
    assert (run.status["reason"], run.status["failures"]) == ("FatalExitCode", 1)
    run.wait_for(lambda: not run.processes(), "the end of every process")


def test_the_budget_resets_once_training_passes_the_failed_step(start):
    text = """
    import os, sys, time
    import lockstep

    attempt = int(os.environ["LOCKSTEP_ATTEMPT"])
    lockstep.report(step=10 * attempt + 1)
    lockstep.report(step=10 * attempt + 2)
    time.sleep(0.5)
    sys.exit(attempt < 3)
    """
    run = start(inline(text, backoffLimit=1)).finish()
    assert run.status["failures"] == 3
    assert "began again" not in run.log


@pytest.mark.parametrize("how", ["hang", pytest.param("stop", marks=pytest.mark.soak)])
def test_a_hung_rank_is_named_with_its_stack_and_no_step_is_lost(start, tmp_path, how):
    faults = chaos.arm(tmp_path / "faults", [fault(5, "forward", how, 1)])
    spec = scripts.spec("plain.py", hangTimeoutSeconds=3)
    status = start(spec, env=faults | {"EPOCHS": "1"}).finish().status
    failure = status["lastFailure"]
    assert (failure["reason"], failure["rank"], status["failures"]) == ("Hang", 1, 1)
    assert ("in wait_for_data" if how == "hang" else "in _strike") in failure["message"]
    assert chaos.redone(tmp_path / "faults") == [] and status["stepsLost"] == 0


def test_a_script_that_begins_again_from_its_first_step_is_told_so(start):
    text = """
    import os, time
    import lockstep

    for step in range(1, 21):
        lockstep.report(step=step)
        time.sleep(0.05)
    raise SystemExit(os.environ["LOCKSTEP_ATTEMPT"] == "0")
    """
    run = start(inline(text)).finish()
    assert "had reached step 20, and began again from its first step" in run.log
    assert run.status["stepsLost"] == 20


def test_so_is_a_script_that_reports_nothing(start):
    text = 'import os; raise SystemExit(os.environ["LOCKSTEP_ATTEMPT"] == "0")'
    assert "It does not call lockstep.resume" in start(inline(text)).finish().log


def test_a_cold_command_hands_its_state_over_too(start, tmp_path):
    faults = chaos.arm(tmp_path / "faults", [fault(5, "forward", "kill", 1)])
    spec = scripts.spec("plain.py", launcher="env python", workers=2)
    run = start(spec, env=faults | {"EPOCHS": "1"}).finish()
    assert "restarts are cold" in run.log and "recovered by hand-over at step 4" in run.log
    assert (run.status["lastFailure"]["rank"], chaos.redone(tmp_path / "faults")) == (1, [])


def test_a_lost_worker_is_the_only_one_replaced(start, tmp_path):
    slowly = {"PAUSE": "0.5", "HURRY": str(tmp_path / "hurry")}
    run = start(scripts.spec("plain.py"), env=chaos.arm(tmp_path / "faults") | slowly)
    run.wait_for_step(3)
    before = run.agents()
    before[0].kill()
    run.wait_for(lambda: run.agents().get(0) not in (None, before[0]), "its successor")
    assert [run.agents()[index] for index in (1, 2)] == [before[1], before[2]]
    (tmp_path / "hurry").touch()
    status = run.finish().status
    assert (status["progress"]["step"], status["stepsLost"]) == (60, 0)
    assert chaos.redone(tmp_path / "faults") == []


@pytest.mark.quick
def test_the_same_error_twice_before_the_first_step_ends_the_job_and_is_printed_once(start):
    run = start(inline("import absent_package", workers=2)).finish(1)
    assert (run.status["reason"], run.status["failures"]) == ("StartupError", 2)
    assert run.status["message"].endswith("ModuleNotFoundError: No module named 'absent_package'")
    assert run.log.count("Traceback") == 1 and "warning" not in run.log


def test_after_a_step_that_is_never_reported_the_same_error_gets_all_its_retries(start):
    text = """
    import torch

    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
    raise OSError("the disk is full")
    """
    run = start(inline(text, backoffLimit=2)).finish(1)
    assert (run.status["reason"], run.status["failures"]) == ("BackoffLimitExceeded", 3)


def test_a_script_that_calls_resume_is_never_told_to(start):
    text = """
    import os, time, torch, lockstep

    attempt = int(os.environ["LOCKSTEP_ATTEMPT"])
    if attempt == 0:  # as after a suspension, no round of these workers has reported
        raise SystemExit(1)
    run = lockstep.resume(torch.nn.Linear(1, 1))
    while run.step < 5:
        run.commit()
    if attempt == 1:
        time.sleep(1.5)
        os.kill(os.getpid(), 9)
    """
    log = start(inline(text)).finish().log
    assert "no rank was left to hand over its state, and it had no checkpoint yet" in log
    assert "lockstep.resume" not in log
