"""What the leader says of failures that it counts as one."""

import pytest

from lockstep.agent.leader.leader import Leader
from lockstep.protocol.messages import Incident, MemberStatus, Summary, WorkerStatus
from lockstep_api.job import Assignment
from lockstep_api.ledger import Failure, Ledger
from lockstep_api.report import Report
from tests.policy.world import TRAIN, running


def test_a_survivor_that_runs_out_of_memory_is_named_beside_the_first_failure():
    world = running(workers=2, **TRAIN)
    summary = Summary(report=Report(job_uid="uid"))
    leader = Leader(Assignment.of(world.job, durable=False), (0, 0), summary, float, bool)
    leader.take(world.rosters[-1].roster)
    for worker, reason in enumerate(["Killed", "OOMKilled"]):
        incident = Incident(key=(1, 1), step=5, failure=Failure(worker=worker, reason=reason))
        status = WorkerStatus(member=MemberStatus(), ledger=Ledger(), incidents=[incident])
        leader.receive((worker, 0), status)
    leader.decide()
    report = leader.summary.report
    assert (report.ledger.failures, report.last_failure.reason) == (1, "Killed")
    assert "worker 1 failed: OOMKilled: raise its memory limit" in report.notices[0]


def test_an_exception_of_several_lines_is_compared_whole():
    def failure(cause):
        error = f"RuntimeError: CUDA error: {cause}\nCompile with a flag."
        message = f'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\n{error}'
        return Failure(worker=0, reason="Exception", message=message)

    assert failure("busy").startup_verdict(failure("out of memory")) is None
    assert (
        "step: RuntimeError: CUDA error: busy"
        in failure("busy").startup_verdict(failure("busy"))[1]
    )


def test_a_worker_that_connects_late_hears_of_the_scripts_files_before_any_order():
    world = running(workers=2, **TRAIN)
    summary = Summary(report=Report(job_uid="uid"))
    leader = Leader(Assignment.of(world.job, durable=False), (0, 0), summary, float, bool)
    leader.take(world.rosters[-1].roster)
    leader.receive((0, 0), WorkerStatus(member=MemberStatus(), ledger=Ledger(has_files=True)))
    leader.lost((1, 0))
    leader.decide()
    _, told, order = leader.greeting((1, 0))
    assert told.report.ledger.has_files and order.kind == "order"


@pytest.mark.parametrize(
    ("seconds", "is_hung"),
    [
        ({"seconds_waiting": 9999}, False),
        ({"seconds_stuck": 599}, False),
        ({"seconds_stuck": 600}, True),
    ],
)
def test_before_the_first_step_only_gpus_that_are_stuck_make_a_hang(seconds, is_hung):
    world = running(workers=1, hangTimeoutSeconds=5, **TRAIN)
    summary = Summary(report=Report(job_uid="uid"))
    leader = Leader(Assignment.of(world.job, durable=False), (0, 0), summary, float, bool)
    leader.take(world.rosters[-1].roster)
    in_round = {"state": "inRound", "round": 1, "round_generation": leader.generation, **seconds}
    for member in ({"state": "ready"}, {"state": "ready"}, in_round):
        leader.receive((0, 0), WorkerStatus(member=MemberStatus(**member), ledger=Ledger()))
        leader.decide()
    failure = leader.summary.report.last_failure
    assert (failure and failure.reason) == ("Hang" if is_hung else None)
