"""Who trains together and from whose state, for crews that are hard to bring about for real."""

import pytest

from lockstep.agent import hangs
from lockstep.agent.crew import Crew
from lockstep.agent.rounds import PATIENCE_SECONDS, Rounds
from lockstep.protocol import Mark, RankStanding, Saves, Standing
from lockstep.pulse import Activity
from lockstep_api.ledger import Ledger, Limits
from lockstep_api.roster import Member, Roster

ABSENT = None


def worker(step=None, *, state="ready", round=1, leaving=None, **fields):
    mark = None if step is None else Mark(step, False, round)
    return Standing(
        ranks=[RankStanding(state=state, mark=mark, round=round, **fields)],
        leaving_seconds=leaving,
        ledger=Ledger(),
    )


def order_for(*workers, quorum=1, durable=False, successor=False, waited=0, relieved=None):
    members = [
        Member(worker=i, incarnation=0, address="host:1", relieved=relieved)
        for i in range(len(workers))
    ]
    limits = Limits(backoff_limit=3, fatal_exit_codes=[], hang_timeout_seconds=0)
    roster = Roster(generation=1, members=members, quorum=quorum, limits=limits, ledger=Ledger())
    present = {(i, 0): standing for i, standing in enumerate(workers) if standing}
    crew, rounds = Crew(roster, present, False, [], successor), Rounds(durable=durable)
    for now in (1, 1 + waited):
        rounds.advance(crew, Ledger(round=7), now)
    return rounds.order


@pytest.mark.parametrize(
    ("workers", "options", "seated", "source", "receivers"),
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
def test_a_round_starts_from_the_furthest_state(workers, options, seated, source, receivers):
    order = order_for(*workers, **options)
    assert [seat.worker[0] for seat in order.seats] == seated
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
            [worker(5, leaving=0, saves=Saves(begun_step=5))],
            {"durable": True, "successor": True},
        ),
    ],
)
def test_it_waits_rather_than_lose_a_state_or_change_the_size(workers, options):
    order = order_for(*workers, **options)
    assert (order.round, order.released) == (None, [])


@pytest.mark.parametrize(
    ("seconds", "relieved", "successor", "seated"),
    [
        (1, None, "building", [0, 1]),
        (3, None, "building", []),
        (29, True, "building", [0, 1]),
        (31, True, "building", []),
        (1, True, "ready", [1, 2]),
    ],
)
def test_a_needed_leaver_trains_on_for_a_while_until_its_successor_is_warm(
    seconds, relieved, successor, seated
):
    order = order_for(
        worker(5, leaving=seconds),
        worker(5),
        worker(state=successor, round=0),
        quorum=2,
        relieved=relieved,
    )
    assert [seat.worker[0] for seat in order.seats] == seated
    assert order.released == ([] if 0 in seated else [(0, 0)])


def test_a_leaver_hands_over_or_saves_before_it_may_go():
    handover = order_for(worker(5, leaving=0), worker(), quorum=2)
    assert (handover.round.farewell, handover.round.receivers, handover.released) == (True, [1], [])
    assert order_for(worker(5, leaving=0), durable=True).round.farewell
    saved = worker(5, leaving=0, saves=Saves(begun_step=5, saved_step=5))
    assert order_for(saved, durable=True, successor=True).released == [(0, 0)]
    assert order_for(worker(5, leaving=0)).released == [(0, 0)]


@pytest.mark.parametrize(("size", "running"), [(2, 3), (3, 0)])
def test_a_new_leader_lets_a_whole_round_reach_its_step_boundary(size, running):
    seated = Standing(
        ranks=[RankStanding(state="seated", round=3, round_size=size)], ledger=Ledger()
    )
    order = order_for(seated, seated)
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
    assert bool(hangs.hang(hangs.Vitals(activity, step, silent, stopped, 0), timeout)) == hung


@pytest.mark.parametrize("heard", [False, True])
def test_collectives_are_broken_off_only_once_every_rank_knows_of_the_abort(heard):
    ranks = [worker(state="seated", round_size=3, aborted=aborted) for aborted in (True, heard)]
    order = order_for(*ranks, worker(state="building"))
    assert (order.running, order.unblock) == (0, heard)


def test_a_leaver_with_a_part_of_the_state_does_not_train_on():
    def leavers(parted):
        crew = [worker(5, leaving=0, parted=parted), worker(5, parted=parted)]
        return order_for(*crew, quorum=2, relieved=True).released

    assert (leavers(parted=False), leavers(parted=True)) == ([], [(0, 0)])


def test_a_rank_that_leaves_a_round_ends_it_for_all():
    ranks = [worker(state="seated", round_size=2, aborted=aborted) for aborted in (True, False)]
    order = order_for(*ranks)
    assert (order.running, order.unblock) == (0, False)
