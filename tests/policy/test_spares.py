"""Spares are pods like any other, for which nothing waits."""

from lockstep_api.report import Report
from lockstep_operator.policy.model import Why
from tests.policy.world import TRAIN, World, running

NO_ROOM = Why("Unschedulable", "no node has room")


def members(world):
    return [member.id for member in world.rosters[-1].roster.members]


def training(**fields):
    return Report(job_uid="uid", phase="Training", reason="Training", **fields)


def test_a_spare_that_finds_no_node_neither_delays_the_start_nor_gives_the_reason():
    world = World(workers=2, spares=1, **TRAIN)
    world.settle()
    world.change((2, 0), waiting=NO_ROOM)
    world.run((0, 0), (1, 0), warm=False)
    world.settle()
    roster = world.rosters[-1].roster
    assert (members(world), roster.quorum, roster.workers) == ([(0, 0), (1, 0)], 2, 2)
    assert world.status.reason == "Starting"
    world.know(report=training(spares=0))
    world.settle()
    assert (world.status.state, world.status.workers, world.status.spares) == ("Running", 2, 0)
    assert "0 of 1 spare warm; worker 2: no node has room" in world.status.message


def test_a_spare_is_on_the_roster_only_once_it_is_warm():
    world = World(workers=2, spares=1, **TRAIN)
    world.settle()
    world.run(warm=False)
    world.settle()
    assert members(world) == [(0, 0), (1, 0)]
    world.run((2, 0))
    world.know(report=training(spares=1, survives_node_loss=True))
    world.settle()
    status = world.status
    assert (status.workers, status.spares, status.survives_node_loss) == (2, 1, True)
    assert len(members(world)) == 3 and world.rosters[-1].roster.quorum == 2


def test_only_a_job_with_spares_needs_a_newer_agent():
    versions = [running(spares=n, **TRAIN).rosters[-1].roster.version for n in (0, 1)]
    assert versions == [1, 2]


def test_the_workers_of_a_dead_node_are_one_event_and_are_replaced_together():
    world = running(workers=3, spares=2, **TRAIN)
    for id in ((0, 0), (3, 0)):
        world.change(id, node="dead")
    world.know(cut_off=frozenset({(0, 0), (3, 0)}))
    (event,) = (one for one in world.decide().events if one.reason == "WorkerDisrupted")
    assert event.message.startswith("workers 0, 3 were lost") and "node dead" in event.message
    world.settle()
    assert (members(world), world.status.disruptions) == ([(1, 0), (2, 0), (4, 0)], 2)
    assert [(one.index, one.avoid_node) for one in world.created[5:]] == [(0, "dead"), (3, "dead")]


def test_a_job_whose_workers_have_all_gone_silent_is_not_said_to_train():
    world = running(workers=2, **TRAIN)
    world.know(is_silent=True)
    world.settle()
    assert (world.status.state, world.status.reason) == ("Recovering", "Unreachable")


def test_under_kueue_a_lost_node_restarts_no_other_worker_if_spares_cover_it():
    world = running(workers=2, spares=1, scheduling={"provider": "kueue", "queue": "q"}, **TRAIN)
    world.know(cut_off=frozenset({(0, 0)}))
    world.settle()
    assert world.live() == members(world) == [(1, 0), (2, 0)]
