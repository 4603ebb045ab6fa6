"""Which nodes a job avoids, and how its workers leave them."""

import pytest

from lockstep_api.ledger import Failure, Ledger
from lockstep_api.report import Complaint, Report
from lockstep_api.status import Progress
from lockstep_operator.policy.model import Nodes, Refusal, Why
from tests.policy.world import COMMAND, TRAIN, World

XID = {"b": "its condition XIDErrors is True"}
UNSCHEDULABLE = Why("Unschedulable", "0/2 nodes are available")


def placed(kind=TRAIN, **spec):
    """Worker 0 trains on node a, and worker 1 on node b."""
    world = World(workers=2, **kind, **spec)
    world.know(nodes=Nodes(), durable=True)
    world.settle()
    for id, node in zip(world.live(), "abc", strict=False):
        world.run(id, node=node)
    world.settle()
    tell(world)
    return world


def tell(world, step=5, phase="Training", **fields):
    progress = Progress(step=step)
    fields = {"survives_node_loss": True} | fields
    world.know(report=Report(job_uid="uid", phase=phase, progress=progress, **fields))
    world.settle()


def fail(world, node, step=5, **fields):
    count = world.status.failures + 1
    failure = Failure(**{"worker": 1, "reason": "Killed", "node": node} | fields)
    ledger = Ledger(process_failures=count, furthest_step=step)
    tell(world, step, "Recovering", last_failure=failure, ledger=ledger)


def avoided(world):
    return [(one.name, one.reason) for one in world.status.avoided_nodes]


def may_move(world):
    return bool(world.rosters[-1].roster.limits.may_move)


def move(world, node, warm=True):
    world.run(world.live()[-1], node=node, warm=warm)
    world.settle()


def exception(line):
    return {"reason": "Exception", "message": f"Traceback:\n  File 'a.py'\n    a\n{line}"}


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ({}, None),
        ({"is_repeat": True}, "RepeatedFailures"),
        ({"is_repeat": True, "reason": "Hang"}, "RepeatedFailures"),
        ({"is_repeat": True, **exception("RuntimeError: CUDA error")}, "RepeatedFailures"),
        ({"is_repeat": True, **exception("NameError: name 'a'")}, None),
        ({"is_repeat": True, "reason": "OOMKilled"}, None),
        ({"is_repeat": True, "is_shared": True}, None),
        ({"reason": "DeviceCheck"}, "DeviceCheck"),
        ({"reason": "ReplicaMismatch"}, "ReplicaMismatch"),
        ({"reason": "ReplicaMismatch", "is_shared": True}, None),
    ],
)
def test_which_failures_accuse_a_node(failure, reason):
    fail(world := placed(), "b", **failure)
    assert avoided(world) == ([("b", reason)] if reason else [])
    assert len(world.live()) == (3 if reason else 2)


def test_a_worker_leaves_a_reported_node_once_its_successor_has_another():
    world = placed()
    world.know(nodes=Nodes(XID, suspects=["z"]))
    world.settle()
    assert world.live() == [(0, 0), (1, 0), (1, 1)] and world.status.state == "Running"
    assert (world.created[-1].forbidden_nodes, world.created[-1].suspect_nodes) == (
        ("b",),
        ("b", "z"),
    )
    move(world, "c", warm=False)
    assert world.live() == [(0, 0), (1, 1)]
    assert [(one.id, one.is_faulty) for one in world.rosters[-1].roster.members if one.leaving] == [
        ((1, 0), True)
    ]
    assert (world.status.failures, world.status.disruptions) == (0, 1)
    world.know(nodes=Nodes())
    world.settle()
    assert avoided(world) == []


def test_with_nowhere_to_go_it_stays_until_there_is():
    fail(world := placed(), "b", is_repeat=True)
    assert may_move(world)
    world.change((1, 1), waiting=UNSCHEDULABLE)
    tell(world)
    world.settle(3000)
    assert (1, 0) in world.live() and not may_move(world) and world.status.state == "Running"
    assert "worker 1 stays on node b (RepeatedFailures)" in world.status.message
    move(world, "c")
    assert world.live() == [(0, 0), (1, 1)] and "stays" not in world.status.message


@pytest.mark.parametrize(
    ("later", "is_blamed"),
    [
        ({"step": 5}, False),
        ({"step": 5, "worker": 0}, False),
        ({"step": 9}, False),
        ({"step": 9, "worker": 0}, True),
        ({"step": 9, "after": 4000}, True),
    ],
)
def test_a_fault_that_a_move_does_not_cure_is_the_programs(later, is_blamed):
    fail(world := placed(), "b", is_repeat=True)
    move(world, "c")
    assert not may_move(world)
    world.settle(later.pop("after", 0))
    fail(world, "ac"[later.get("worker", 1)], **later)
    assert avoided(world) == [("b", "RepeatedFailures")] * is_blamed
    fail(world, "c", later["step"], is_repeat=True)
    assert len(world.created) == 3 + ("worker" not in later and is_blamed)


def test_a_job_that_fails_before_a_move_has_helped_blames_no_node():
    fail(world := placed(activeDeadlineSeconds=60), "b", is_repeat=True)
    world.settle(60)
    assert world.status.state == "Failed" and avoided(world) == [] and not world.live()


def test_only_a_lasting_straggler_moves_and_only_once():
    def lag(worker, seconds):
        tell(world, complaints=[Complaint(worker=worker, reason="Straggler", message="slow")])
        world.settle(seconds)

    world = placed()
    lag((1, 0), 29)
    tell(world)
    lag((1, 0), 29)
    assert avoided(world) == []
    lag((1, 0), 1)
    move(world, "c", warm=False)
    assert avoided(world) == [("b", "Straggler")] and (1, 0) in world.live()
    move(world, "c")
    lag((1, 1), 30)
    assert avoided(world) == [] and world.live() == [(0, 0), (1, 1)]


@pytest.mark.parametrize(("is_safe", "pods"), [(True, [(0, 0)]), (False, [(0, 0), (1, 0)])])
def test_under_a_full_quota_a_worker_leaves_first_unless_the_state_would_go(is_safe, pods):
    world = placed()
    world.know(durable=False, refusal=Refusal(Why("QuotaExceeded", "full")))
    tell(world, survives_node_loss=is_safe)
    world.know(nodes=Nodes(XID))
    world.settle()
    assert world.live() == pods


@pytest.mark.parametrize("spec", [{"scheduling": {"provider": "kueue", "queue": "q"}}, COMMAND])
def test_where_no_successor_can_ask_one_try_is_made(spec):
    world = placed(COMMAND) if spec is COMMAND else placed(**spec)
    world.know(nodes=Nodes(XID, are_all_faulty=True))
    world.settle()
    assert world.live() == [(0, 0), (1, 0)] and "stays on node b" in world.status.message
    world.know(nodes=Nodes(XID), report=None)
    world.settle()
    world.workers = {id: one for id, one in world.workers.items() if not one.deleting}
    world.settle()
    move(world, "b")
    assert world.live()[-1] == (1, 1) and world.status.disruptions == 1


def test_a_recreate_job_prefers_other_nodes_after_two_failures_on_one():
    world = placed(COMMAND)
    for _ in range(2):
        assert avoided(world) == []
        world.run(id := world.live()[-1], node="b")
        world.end(id, 1)
        for seconds in (0, 3, 3):
            world.settle(seconds)
            world.workers = {id: one for id, one in world.workers.items() if not one.deleting}
    assert avoided(world) == [("b", "RepeatedFailures")]
    assert world.created[-1].suspect_nodes == ("b",)


@pytest.mark.parametrize("was_spread", [True, False])
def test_crowded_workers_spread_out_again(was_spread):
    world = placed()
    world.status.bookkeeping.nodes.was_spread = was_spread
    world.change((1, 0), node="a")
    tell(world, survives_node_loss=False)
    world.settle(30)
    assert [one.forbidden_nodes for one in world.created[2:]] == [("a",)] * was_spread
    if was_spread:
        move(world, "b")
        assert world.live() == [(0, 0), (1, 1)] and world.status.disruptions == 0
