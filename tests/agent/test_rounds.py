"""Who trains together and from whose state, in cases that are hard to bring about for real."""

import pytest

from lockstep.agent import hangs
from lockstep.agent.leader.rounds import PATIENCE_SECONDS, Rounds
from lockstep.agent.leader.shards import survives_node_loss
from lockstep.agent.leader.view import View
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.messages import (
    RankStatus,
    Section,
    StateVersion,
    StorageStatus,
    WorkerStatus,
)
from lockstep_api.ledger import Ledger, Limits
from lockstep_api.roster import Member, Roster

ABSENT = None


def worker(step=None, *, state="ready", round=1, leaving=None, **fields):
    version = None if step is None else StateVersion(step, False, round)
    rank = RankStatus(state=state, version=version, round=round, **fields)
    return WorkerStatus(ranks=[rank], leaving_seconds=leaving, ledger=Ledger(round=7))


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
    rounds = Rounds(lambda: now, durable=job.get("durable", False))
    rounds.advance(view, Ledger(round=7))
    now += waited
    rounds.advance(view, Ledger(round=7))
    return rounds.order


@pytest.mark.parametrize(
    ("workers", "options", "members", "source", "receivers"),
    [
        ([worker(), worker()], {}, [0, 1], 0, [1]),
        ([worker(), worker(5), worker(6), worker(6)], {}, [0, 1, 2, 3], 2, [0, 1]),
        # The same step, reached in another round, may be other weights.
        ([worker(5, round=1), worker(5, round=2)], {}, [0, 1], 1, [0]),
        ([ABSENT, worker(5)], {}, [1], 0, []),
        ([worker(state="building"), worker(5)], {"waited": PATIENCE_SECONDS}, [1], 0, []),
        ([worker(5, leaving=0), worker(5)], {}, [1], 0, []),
    ],
)
def test_a_round_starts_from_the_furthest_state(workers, options, members, source, receivers):
    order = order_for(*workers, **options)
    assert [id.worker[0] for id in order.members] == members
    assert (order.round.number, order.round.source, order.round.receivers) == (8, source, receivers)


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
    assert (order.round, order.released) == (None, [])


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
        worker(5),
        worker(state=successor, round=0),
        quorum=2,
        relieved=relieved,
    )
    assert [id.worker[0] for id in order.members] == members
    assert order.released == ([] if 0 in members else [(0, 0)])


def test_a_leaver_hands_over_or_saves_before_it_may_go():
    order = order_for(worker(5, leaving=0), worker(), quorum=2)
    members, sources = ([id.worker[0] for id in ids] for ids in (order.members, order.sources))
    assert (order.round.transfer_only, members, sources, order.released) == (True, [1], [0], [])
    assert order_for(worker(5, leaving=0), durable=True).round.transfer_only
    saved = worker(5, leaving=0, storage=StorageStatus(begun_step=5, saved_step=5))
    assert order_for(saved, durable=True, successor=True).released == [(0, 0)]
    assert order_for(worker(5, leaving=0)).released == [(0, 0)]


@pytest.mark.parametrize(("size", "running"), [(2, 3), (3, 0)])
def test_a_new_leader_lets_a_whole_round_reach_its_step_boundary(size, running):
    members = WorkerStatus(
        ranks=[RankStatus(state="seated", round=3, round_size=size)], ledger=Ledger(round=7)
    )
    order = order_for(members, members)
    assert (order.running, order.pause) == (running, bool(running))


@pytest.mark.parametrize(
    ("activity", "step", "silent", "stopped", "timeout", "hung"),
    [
        (Activity.WORKING, 1, 600, 0, 600, True),
        (Activity.BUILDING, 1, 600, 0, 5, True),
        (Activity.BUILDING, 1, 599, 0, 5, False),
        (Activity.BUILDING, 0, 9999, 0, 5, False),
        (Activity.WORKING, 1, 599, 0, 600, False),
        (Activity.WORKING, 0, 9999, 0, 600, False),
        (Activity.WAITING_FOR_PEERS, 1, 9999, 0, 600, False),
        (Activity.WAITING_FOR_STORAGE, 1, 9999, 0, 600, False),
        (Activity.WAITING_FOR_PEERS, 0, 10, 10, 600, True),
        (Activity.WORKING, 1, 9999, 9999, 0, False),
    ],
)
def test_what_is_a_hang(activity, step, silent, stopped, timeout, hung):
    assert bool(hangs.hang(hangs.Vitals(activity, step, silent, stopped), timeout)) == hung


@pytest.mark.parametrize("heard", [False, True])
def test_collectives_are_broken_off_only_once_every_rank_knows_of_the_abort(heard):
    ranks = [worker(state="seated", round_size=3, aborted=aborted) for aborted in (True, heard)]
    order = order_for(*ranks, worker(state="building"))
    assert (order.running, order.unblock) == (0, heard)


def test_a_leaver_with_no_state_to_offer_does_not_train_on():
    def released(step):
        workers = worker(step, leaving=0), worker(step)
        return order_for(*workers, quorum=2, relieved=True).released

    assert (released(5), released(None)) == ([], [(0, 0)])


def test_a_rank_that_leaves_a_round_ends_it_for_all():
    ranks = [worker(state="seated", round_size=2, has_left=left) for left in (True, False)]
    order = order_for(*ranks)
    assert (order.running, order.unblock) == (0, False)


def test_a_fixed_job_never_has_more_ranks_than_workers():
    """Workers 0 and 1 are leaving, and only the successor of 0 is warm."""
    leaving = [worker(5, leaving=3, rank=rank) for rank in (0, 1)]
    successors = worker(round=0), worker(round=0, state="building")
    workers = *leaving, worker(5, rank=2), *successors
    order = order_for(*workers, indices=[0, 1, 2, 0, 1], size=3, quorum=3, relieved=True)
    assert [id.worker for id in order.members] == [(0, 3), (1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("had", "expected"),
    [([ABSENT, 1, 2, 3], [3, 1, 2]), ([None, 1, 2, 0], [3, 1, 2, 0]), ([0, None, 2], [0, 1, 2])],
)
def test_survivors_keep_their_ranks(had, expected):
    workers = [worker(5, rank=rank) for rank in had]
    if len(expected) < len(had):
        workers[0] = ABSENT
    assert [id.worker[0] for id in order_for(*workers).members] == expected


def test_a_state_in_shared_memory_is_waited_for():
    for step in (5, 6):
        assert order_for(worker(step, state="building"), worker(5), waited=999).round is None


@pytest.mark.parametrize(
    ("second", "waited", "members"),
    [
        (worker(5, rank=1), 0, [0, 1]),
        (ABSENT, 0, [0, 2]),
        (worker(5, rank=1, leaving=0), 0, [0, 2]),
        (worker(state="building", rank=1), 0, []),
        (worker(state="building", rank=1), PATIENCE_SECONDS, [0, 2]),
    ],
)
def test_a_spare_takes_the_place_of_a_worker_that_is_gone(second, waited, members):
    order = order_for(worker(5, rank=0), second, worker(round=0), size=2, quorum=2, waited=waited)
    assert [id.worker[0] for id in order.members] == members


def test_the_start_waits_for_no_spare():
    fresh, cold = worker(round=0), worker(state="building", round=0)
    assert len(order_for(fresh, cold, fresh, size=2, quorum=2).members) == 2


def holding(shard, step, *, copy=None, trusts=True, has_next_step=False, **fields):
    """One of three ranks, after its hand-over."""
    about = {"step": step, "round": 1, "shards": 3, "nbytes": 1, "trusts_replay": trusts}
    part = about | {"has_next_step": has_next_step, "token": f"at {shard}"}
    sections = [Section(**about), Section(shard=shard, **part)]
    if copy is not None:
        sections.append(Section(shard=copy, is_replayed=True, **part))
    return worker(sections=sections, **fields)


def supplied(order):
    supply = order.round.supply
    return supply and (supply.version.step, [int(part.token[-1]) for part in supply.parts])


@pytest.mark.parametrize(
    ("workers", "supply"),
    [
        ([holding(0, 5, copy=2), holding(1, 5, copy=0), holding(2, 5, copy=1)], (5, [0, 1, 2])),
        ([holding(0, 5, copy=2), worker(), holding(2, 5, copy=1)], (5, [0, 2, 2])),
        (
            [holding(0, 6, copy=2), worker(), holding(2, 5, copy=1, has_next_step=True)],
            (6, [0, 2, 0]),
        ),
        (
            [holding(0, 5, copy=2, has_next_step=True), worker(), holding(2, 5, copy=1)],
            (5, [0, 2, 2]),
        ),
        ([holding(0, 6, copy=2), worker(), holding(2, 5, copy=1)], None),
        ([holding(0, 5, copy=2, trusts=False), worker(), holding(2, 5, copy=1)], None),
        ([holding(0, 5, copy=2), worker(), worker()], None),
    ],
)
def test_a_round_starts_from_the_furthest_sharded_state_that_is_whole(workers, supply):
    order = order_for(*workers)
    assert (supplied(order), order.round.resume) == (supply, supply is None)


def test_a_leaver_stays_only_for_a_shard_that_no_other_holds():
    covered = order_for(holding(0, 5, copy=2), holding(1, 5, leaving=0), holding(2, 5, copy=1))
    assert (supplied(covered), covered.released) == ((5, [0, 2, 2]), [(1, 0)])
    needed = order_for(holding(0, 5), holding(1, 5, leaving=0), holding(2, 5), durable=True)
    assert (supplied(needed), needed.released, needed.round.saves) == ((5, [0, 1, 2]), [], True)
    assert len(needed.members) == 2
    everyone = order_for(*(holding(n, 5, leaving=0) for n in range(3)), durable=True)
    assert (everyone.round.transfer_only, len(everyone.members), everyone.released) == (True, 3, [])


def test_the_writer_of_the_last_checkpoint_holds_its_step():
    behind = holding(0, 5, has_next_step=True, leaving=0, last_wrote=1)
    order = order_for(behind, holding(1, 6, leaving=0), holding(2, 6, leaving=0), durable=True)
    assert (order.round.supply.version.step, order.round.writer) == (6, 1)


@pytest.mark.parametrize(
    ("workers", "nodes", "survives"),
    [
        ([worker(), worker()], "ab", None),
        ([worker(5), worker(5)], "ab", True),
        ([worker(5), worker(5), worker()], "aab", False),
        ([worker(5, round=2), worker(3, round=1)], "ab", False),
        ([worker(5, holds=[0, 1], shards=2), worker(5, holds=[1, 0], shards=2)], "ab", True),
        ([worker(5, holds=[0, 1], shards=2), worker(5, holds=[1], shards=2)], "ab", False),
        ([holding(0, 5, copy=2), holding(1, 5, copy=0), holding(2, 5, copy=1)], "abc", True),
        ([holding(0, 5, copy=2), holding(1, 5, copy=0), holding(2, 5, copy=1)], "aab", False),
    ],
)
def test_the_state_survives_a_node_if_all_of_it_is_on_two(workers, nodes, survives):
    present = {(n, 0): one.model_copy(update={"node": nodes[n]}) for n, one in enumerate(workers)}
    assert survives_node_loss(View(None, present, False, [], False)) is survives
