"""Workers that do not answer: the last holder of the state, and the two sides of a partition."""

import pytest

from lockstep_api.report import Report
from lockstep_api.status import Progress
from lockstep_operator.policy.model import Create
from tests.policy.world import COMMAND, TRAIN, running

SCRIPT = COMMAND | {"restartStrategy": "InPlace"}


def report(phase="Training", **fields):
    return Report(job_uid="uid", phase=phase, progress=Progress(step=7), **fields)


def training(*, holds_state=True, **spec):
    world = running(**spec)
    world.know(report=report(survives_node_loss=False if holds_state else None))
    world.settle()
    return world


def members(world):
    return [member.id for member in world.rosters[-1].roster.members]


def cut_off_first(world):
    world.know(cut_off=frozenset({(0, 0)}), report=report("Recovering"))
    world.settle()


@pytest.mark.parametrize("program", [TRAIN, SCRIPT], ids=["train", "script"])
def test_a_silent_holder_is_replaced_at_once_and_waited_for_a_minute(program):
    world = training(spares=1, **program)
    cut_off_first(world)
    assert world.live() == [(0, 1), (1, 0)] and world.rosters[-1].leader == (1, 0)
    world.settle(59)
    assert (0, 0) in members(world) and world.status.reason == "WaitingForState"
    assert "worker 0 has until 00:01:00 UTC" in world.status.message
    world.settle(1)
    assert (0, 0) not in members(world)


def test_a_holder_that_comes_back_stays_until_it_has_left():
    world = training(spares=1, **TRAIN)
    cut_off_first(world)
    world.know(cut_off=frozenset(), report=report())
    world.settle(8)
    assert (0, 0) in members(world)


def test_nobody_waits_once_training_goes_on_or_if_there_was_no_state():
    world = training(workers=2, spares=1, **TRAIN)
    cut_off_first(world)
    world.know(report=report())
    world.settle()
    assert (0, 0) not in members(world)

    world = training(holds_state=False, spares=1, **SCRIPT)
    cut_off_first(world)
    assert (0, 0) not in members(world)


def test_the_heartbeats_timeout_reaches_the_agents_when_it_is_edited():
    world = training(**TRAIN)
    world.edit(heartbeat_timeout_seconds=20)
    world.settle()
    timeouts = [one.roster.limits.heartbeat_timeout_seconds for one in world.rosters]
    assert (timeouts[0], timeouts[-1]) == (5, 20)


@pytest.mark.parametrize(
    ("workers", "apart", "leader_has_state", "replaced"),
    [(2, [1], True, 1), (2, [1], False, 0), (3, [1], True, 1), (3, [1, 2], True, 0)],
)
def test_one_side_of_a_lasting_partition_is_replaced(workers, apart, leader_has_state, replaced):
    world = training(workers=workers, **TRAIN)
    news = report("Recovering", survives_node_loss=False if leader_has_state else None)
    world.know(partitioned=frozenset((index, 0) for index in apart), report=news)
    world.settle()
    world.settle(29)
    assert world.status.disruptions == 0
    world.settle(1)
    assert world.created[workers:] == [Create(replaced, 1, "node")]
    assert (world.status.disruptions, world.status.failures) == (1, 0)


def test_a_partition_that_heals_replaces_nobody():
    world = training(workers=2, **TRAIN)
    for apart in ({(1, 0)}, set(), {(1, 0)}, set()):
        world.know(partitioned=frozenset(apart))
        world.settle()
        world.settle(20)
    assert len(world.created) == 2
