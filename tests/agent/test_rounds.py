"""Who trains together and from whose state, in cases that are hard to bring about for real."""

from unittest import mock

import pytest

from lockstep.agent.leader.rounds import PATIENCE_SECONDS, Rounds
from lockstep.agent.leader.states import survives_node_loss
from lockstep.agent.leader.view import View
from lockstep.protocol.messages import MemberStatus, StorageStatus, WorkerStatus
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep_api.ledger import Ledger, Limits
from lockstep_api.roster import Member, Roster

ABSENT = None


def worker(step=None, *, state="ready", round=1, leaving=None, written=None, **fields):
    """`step` is in its processes, and `written` in a snapshot."""
    version = None if step is None else StateVersion(step, False, round)
    if written:
        fields["snapshots"] = [Snapshot("id", StateVersion(written, False, round), 1)]
    fields = {"is_uniform": state == "ready"} | fields
    member = MemberStatus(state=state, version=version, round=round, **fields)
    return WorkerStatus(member=member, leaving_seconds=leaving, ledger=Ledger(round=7))


def order_for(*workers, indices=None, size=None, quorum=1, waited=0, **job):
    ids = [(index, number) for number, index in enumerate(indices or ())]
    ids = ids or [(index, 0) for index in range(len(workers))]
    members = [
        Member(worker=index, incarnation=number, address="host:1", relieved=job.get("relieved"))
        for index, number in ids
    ]
    limits = Limits(backoff_limit=3, fatal_exit_codes=[], hang_timeout_seconds=0)
    roster = Roster(
        generation=1, members=members, quorum=quorum, workers=size, limits=limits, ledger=Ledger()
    )
    present = {id: status for id, status in zip(ids, workers, strict=True) if status}
    view, now = View(roster, present, False, [], job.get("successor", False)), 1
    rounds = Rounds(mock.Mock(durable=job.get("durable", False), is_script=False), lambda: now)
    rounds.advance(view, Ledger(round=7))
    now += waited
    rounds.advance(view, Ledger(round=7))
    return rounds.decision


@pytest.mark.parametrize(
    ("workers", "options", "members"),
    [
        ([worker(), worker()], {}, [0, 1]),
        ([ABSENT, worker(5)], {}, [1]),
        ([worker(5, leaving=0), worker(5)], {}, [1]),
    ],
)
def test_a_round_whose_ranks_are_alike_starts_with_no_snapshot(workers, options, members):
    order = order_for(*workers, **options)
    assert [id.worker[0] for id in order.members] == members
    assert (order.round.number, order.plan) == (8, None)


@pytest.mark.parametrize(
    ("workers", "source"),
    [
        ([worker(), worker(5), worker(6), worker(6)], 2),
        # The same step, reached in another round, may be other weights.
        ([worker(5, round=1), worker(5, round=2)], 1),
        ([worker(5), worker(5, state="building")], 1),  # one of whose ranks has died
        ([worker(), worker(5), worker(5, last_wrote=(1, 1))], 2),
        ([worker(written=5), worker(6)], 1),
    ],
)
def test_one_worker_writes_the_furthest_state_for_those_that_lack_it(workers, source):
    order = order_for(*workers)
    assert (order.round, order.transfer.source) == (None, (source, 0))


def test_a_worker_that_is_still_building_fetches_it_and_a_spare_does_not():
    workers = worker(6, written=6), worker(state="building"), worker(round=0)
    transfer = order_for(*workers[:2], worker(round=0, state="building"), size=2).transfer
    assert (transfer.snapshot.version.step, transfer.receivers) == (6, {(1, 0)})
    assert order_for(workers[0], worker(5), size=2).plan.version.step == 6


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        ([worker(state="building"), worker(5)], {}),
        ([ABSENT, worker(5)], {"quorum": 2}),
        ([ABSENT, worker()], {"waited": 999}),
        ([worker(5, leaving=0), worker(state="building")], {"waited": 999}),
        ([worker(5, leaving=0)], {"successor": True}),
        (
            [worker(5, leaving=0, storage=StorageStatus(begun_step=5))],
            {"durable": True, "successor": True},
        ),
    ],
)
def test_it_waits_rather_than_lose_a_state_or_change_the_size(workers, options):
    order = order_for(*workers, **options)
    assert (order.round, order.released) == (None, set())


@pytest.mark.parametrize(
    ("seconds", "relieved", "successor", "members"),
    [
        (1, None, "building", [0, 1]),
        (3, None, "building", []),
        (29, True, "building", [0, 1]),
        (31, True, "building", []),
        (1, True, "ready", [2, 1]),
    ],
)
def test_a_needed_leaver_trains_on_for_a_while_until_its_successor_is_warm(
    seconds, relieved, successor, members
):
    order = order_for(
        worker(5, leaving=seconds),
        worker(5, written=5),
        worker(state=successor, round=0),
        quorum=2,
        relieved=relieved,
    )
    assert [id.worker[0] for id in order.members] == members
    assert order.released == (set() if 0 in members else {(0, 0)})


def test_a_leaver_hands_over_or_saves_before_it_may_go():
    assert order_for(worker(5, leaving=0), worker(), quorum=2).transfer.source == (0, 0)
    leaver = worker(5, written=5, leaving=9)
    order = order_for(leaver, worker(), quorum=2)
    assert (order.transfer.receivers, order.released) == ({(1, 0)}, set())
    assert order_for(leaver, worker(written=5), quorum=2).released == {(0, 0)}
    order = order_for(leaver, durable=True)
    assert (order.save.plan.version.step, order.released, order.is_last_copy) == (5, {(0, 0)}, True)
    saved = worker(5, written=5, leaving=0, storage=StorageStatus(begun_step=5, saved_step=5))
    order = order_for(saved, durable=True, successor=True)
    assert (order.save, order.released) == (None, {(0, 0)})


@pytest.mark.parametrize(("size", "running"), [(2, 3), (3, 0)])
def test_a_new_leader_lets_a_whole_round_reach_its_step_boundary(size, running):
    members = worker(state="inRound", round=3, round_size=size)
    order = order_for(members, members)
    assert (order.running, order.pause) == (running, bool(running))


@pytest.mark.parametrize("heard", [False, True])
def test_collectives_are_broken_off_only_once_every_rank_knows_of_the_abort(heard):
    ranks = [worker(state="inRound", round_size=3, is_safe=is_safe) for is_safe in (True, heard)]
    order = order_for(*ranks, worker(state="building"))
    assert (order.running, order.unblock) == (0, heard)


def test_a_leaver_with_no_state_to_offer_does_not_train_on():
    def released(step):
        workers = worker(step, leaving=0), worker(step)
        return order_for(*workers, quorum=2, relieved=True).released

    assert (released(5), released(None)) == (set(), {(0, 0)})


def test_a_rank_that_leaves_a_round_ends_it_for_all():
    ranks = [worker(state="inRound", round_size=2, has_left=left) for left in (True, False)]
    order = order_for(*ranks)
    assert (order.running, order.unblock) == (0, False)


def test_a_fixed_job_never_has_more_ranks_than_workers():
    """Workers 0 and 1 are leaving, and only the successor of 0 is warm."""
    leaving = [worker(5, leaving=3, index=rank) for rank in (0, 1)]
    successors = worker(round=0), worker(round=0, state="building")
    workers = *leaving, worker(5, written=5, index=2), *successors
    order = order_for(*workers, indices=[0, 1, 2, 0, 1], size=3, quorum=3, relieved=True)
    assert [id.worker for id in order.members] == [(0, 3), (1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("had", "expected"),
    [([ABSENT, 1, 2, 3], [3, 1, 2]), ([None, 1, 2, 0], [3, 1, 2, 0]), ([0, None, 2], [0, 1, 2])],
)
def test_survivors_keep_their_ranks(had, expected):
    workers = [worker(5, index=rank) for rank in had]
    if len(expected) < len(had):
        workers[0] = ABSENT
    assert [id.worker[0] for id in order_for(*workers).members] == expected


def test_a_slow_restart_makes_an_elastic_job_shrink_but_a_hand_over_does_not():
    order = order_for(worker(state="building"), worker(5, written=5), waited=PATIENCE_SECONDS)
    assert [id.worker[0] for id in order.members] == [1]
    restarting = worker(state="building", written=5, handed_over=True)
    assert order_for(restarting, worker(5), waited=999).round is None


@pytest.mark.parametrize(
    ("second", "waited", "members"),
    [
        (worker(5, index=1), 0, [0, 1]),
        (ABSENT, 0, [0, 2]),
        (worker(5, index=1, leaving=0), 0, [0, 2]),
        (worker(state="building", index=1), 0, []),
        (worker(state="building", index=1), PATIENCE_SECONDS, [0, 2]),
    ],
)
def test_a_spare_takes_the_place_of_a_worker_that_is_gone(second, waited, members):
    order = order_for(
        worker(5, written=5, index=0), second, worker(round=0), size=2, quorum=2, waited=waited
    )
    assert [id.worker[0] for id in order.members] == members


def test_the_start_waits_for_no_spare():
    fresh, cold = worker(round=0), worker(state="building", round=0)
    assert len(order_for(fresh, cold, fresh, size=2, quorum=2).members) == 2


def holding(shard, *steps, copy=None, copied=None, **fields):
    """One of three workers. It has `copy` at those steps too, or only at the steps `copied`."""

    def piece(step, of, is_primary=True):
        return Snapshot(f"at {shard}", StateVersion(step, False, 1), 1, of, 3, is_primary)

    own = [piece(step, of) for step in steps for of in (None, shard)]
    copies = [piece(step, copy, False) for step in copied or steps if copy is not None]
    return worker(snapshots=own + copies, **fields)


def supplied(order):
    plan = order.plan
    return plan and (plan.version.step, [int(part.id[-1]) for part in plan.parts])


SAVED_6 = {"last_wrote": (1, 0), "storage": StorageStatus(saved_step=6)}


@pytest.mark.parametrize(
    ("workers", "plan"),
    [
        ([holding(0, 5, copy=2), holding(1, 5, copy=0), holding(2, 5, copy=1)], (5, [0, 1, 2])),
        ([holding(0, 5, 6, copy=2), worker(), holding(2, 5, 6, copy=1)], (6, [0, 2, 2])),
        ([holding(0, 5, 6), worker(), holding(2, 5, 6, copy=1, copied=[5])], (5, [0, 2, 2])),
        ([holding(0, 5, 6), holding(1, 5), holding(2, 5, 6)], (5, [0, 1, 2])),
        ([holding(0, 5, 6, **SAVED_6), holding(1, 5), holding(2, 5, 6)], None),
        ([holding(0, 5, copy=2), worker(), worker()], None),
    ],
)
def test_a_round_starts_from_the_furthest_sharded_state_that_is_whole(workers, plan):
    order = order_for(*workers)
    assert (supplied(order), order.round.resumes) == (plan, plan is None)


def test_a_leaver_stays_only_for_a_shard_that_no_other_holds():
    covered = order_for(holding(0, 5, copy=2), holding(1, 5, leaving=0), holding(2, 5, copy=1))
    assert (supplied(covered), covered.released) == ((5, [0, 2, 2]), {(1, 0)})
    needed = order_for(holding(0, 5), holding(1, 5, leaving=0), holding(2, 5), durable=True)
    assert (supplied(needed), needed.released, len(needed.members)) == ((5, [0, 1, 2]), set(), 2)
    assert needed.save.plan == needed.plan
    everyone = order_for(*(holding(n, 5, leaving=0) for n in range(3)), durable=True)
    assert (everyone.round, len(everyone.save.plan.parts), len(everyone.released)) == (None, 3, 3)


@pytest.mark.parametrize(("phase", "is_ordered"), [(0, True), (1, False)])
def test_leavers_supply_the_parts_of_a_checkpoint_that_was_begun_of_the_same_state(
    phase, is_ordered
):
    begun = StorageStatus(begun_step=5, begun_version=StateVersion(5, phase, 1))
    order = order_for(*(holding(n, 5, leaving=0, storage=begun) for n in range(3)), durable=True)
    assert (order.save is not None) == is_ordered


@pytest.mark.parametrize(
    ("workers", "nodes", "survives"),
    [
        ([worker(), worker()], "ab", None),
        ([worker(5), worker(5)], "ab", True),
        ([worker(5), worker(5), worker()], "aab", False),
        ([worker(5, round=2), worker(3, round=1)], "ab", False),
        ([worker(is_restored=True), worker(is_restored=True)], "ab", False),  # with no copies
        ([holding(0, 5, copy=2), holding(1, 5, copy=0), holding(2, 5, copy=1)], "abc", True),
        ([holding(0, 5, copy=2), holding(1, 5, copy=0), holding(2, 5, copy=1)], "aab", False),
    ],
)
def test_the_state_survives_a_node_if_all_of_it_is_on_two(workers, nodes, survives):
    present = {(n, 0): one.model_copy(update={"node": nodes[n]}) for n, one in enumerate(workers)}
    assert survives_node_loss(View(None, present, False, [], False)) is survives
