"""Whom the leader leaves out, and whom it does not wait for."""

from datetime import UTC, datetime

import pytest

from lockstep.agent.leader.leader import Leader
from lockstep.agent.leader.partitions import to_leave_out
from lockstep.protocol.messages import MemberStatus, Summary, WorkerStatus
from lockstep.protocol.snapshots import StateVersion
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger
from lockstep_api.report import Report
from tests.policy.world import TRAIN, running


def status(unreachable=(), **member):
    peers = [(index, 0) for index in unreachable]
    return WorkerStatus(member=MemberStatus(**member), ledger=Ledger(), unreachable_peers=peers)


@pytest.mark.parametrize(
    ("unreachable", "left_out"),
    [
        ({}, []),
        ({1: [2]}, [2]),
        ({1: [2, 3], 2: [1], 3: [1]}, [1]),
        ({0: [1, 2]}, [1, 2]),
        ({1: [7]}, []),  # whom the leader has lost too
    ],
)
def test_few_workers_are_left_out_and_never_the_leader(unreachable, left_out):
    statuses = {(index, 0): status(unreachable.get(index, ())) for index in range(4)}
    assert sorted(index for index, _ in to_leave_out(statuses, (0, 0))) == left_out


def leader_of(change, **spec):
    world = running(**TRAIN | spec)
    roster = world.rosters[-1].roster
    change(roster)
    job = Assignment.of(world.job, durable=False)
    now = [0.0]
    leader = Leader(job, (0, 0), Summary(report=Report(job_uid="uid")), lambda: now[0], bool)
    leader.take(roster)
    return leader, now


@pytest.mark.parametrize("version", [StateVersion(7, False, 1), None])
def test_a_new_leader_waits_for_a_silent_worker_only_if_it_lacks_the_state(version):
    def await_second(roster):
        roster.members[1].leaving = True
        roster.members[1].awaited_until = datetime.now(UTC)

    leader, _ = leader_of(await_second, spares=1)
    leader.receive((0, 0), status(state="ready", version=version, is_uniform=True))
    order = leader.decide().orders[0, 0]
    assert (order.round is not None) == (version is not None)
    assert leader.summary.report.unreachable == [(1, 0)]


def test_a_worker_counts_as_silent_after_the_jobs_own_timeout():
    leader, now = leader_of(lambda _: None, workers=2, heartbeatTimeoutSeconds=20)
    leader.lost((1, 0))
    for now[0], unreachable in ((19, []), (20, [(1, 0)])):
        leader.receive((0, 0), status())
        leader.decide()
        assert leader.summary.report.unreachable == unreachable
