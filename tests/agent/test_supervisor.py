"""The ways through a fault, and their deadlines, on a clock that the test moves."""

from unittest import mock

import pytest

from lockstep.agent import hangs
from lockstep.agent.supervisor import RankSupervisor, State
from lockstep.agent.ways import way_after
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import (
    Aborted,
    Command,
    HandedOver,
    Join,
    Order,
    Raised,
    RankId,
    Round,
    StateOffer,
    StateVersion,
)
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger

VERSION = StateVersion(5, False, 1)


def job(gpus, recovery):
    spec = {"gpusPerWorker": gpus, "train": {"recovery": recovery}}
    return Assignment(name="job", namespace="ns", uid="uid", processes=1, durable=True, spec=spec)


class InRound:
    def __init__(self, gpus=0, recovery="inPlace"):
        self.now, self.beat = 1, Heartbeat(activity=Activity.WAITING_FOR_PEERS, beat_at=1, step=5)
        self.process = mock.Mock(heartbeat=self.beat, is_stopped=lambda: False)
        owner = mock.Mock(ledger=Ledger(), hang_timeout=600, step=5)
        self.rank = RankSupervisor(
            owner, job(gpus, recovery), ((0, 0), 0), self.process, lambda: self.now
        )
        self.rank.tick()
        self.rank.hear(Join())
        round = Round(number=1, generation=0, size=1, source=0, receivers=[], writer=0, host="")
        self.rank.obey(Order(running=1, round=round, members=[RankId((0, 0), 0, 1)]))

    def after(self, seconds):
        self.now += seconds
        self.rank.tick()
        return self.rank.state

    @property
    def commands(self):
        sent = [call.args[0] for call in self.process.send.call_args_list]
        return [message.verb for message in sent if isinstance(message, Command)]


@pytest.mark.parametrize(
    ("recovery", "gpus", "after_a_fault", "after_a_pause"),
    [
        ("live", 0, "inPlace", "inPlace"),
        ("live", 1, "handover", "inPlace"),
        ("inPlace", 1, "inPlace", "inPlace"),
        ("handover", 0, "handover", "inPlace"),
        ("handover", 1, "handover", "handover"),
        ("checkpoint", 0, "checkpoint", "inPlace"),
        ("checkpoint", 1, "checkpoint", "handover"),
    ],
)
def test_the_first_way(recovery, gpus, after_a_fault, after_a_pause):
    ways = [way_after(job(gpus, recovery), planned=planned) for planned in (False, True)]
    assert ways == [after_a_fault, after_a_pause]


def test_in_place_falls_back_to_hand_over_and_that_to_the_checkpoint():
    one = InRound()
    one.rank.obey(Order())
    assert one.after(hangs.ABORT_SECONDS - 1) is State.ABORTING
    assert one.after(1) is State.HANDING_OVER
    one.beat.copied_at = one.now + 20
    assert one.after(20 + hangs.COPY_SECONDS - 1) is State.HANDING_OVER
    assert one.after(1) is State.EXITING
    one.rank.exited(137, out_of_memory=False, stack="")
    assert one.commands == ["abort", "unblock", "handOver"]
    assert (one.rank.status().version, one.rank.incidents.uncounted) == (None, [])


def test_a_rank_at_work_has_no_deadline_but_an_abort_that_blocks_has():
    one = InRound()
    one.beat.activity = Activity.WORKING
    one.rank.obey(Order())
    assert one.after(100) is State.ABORTING
    one.beat.abort_began_at = one.now
    assert one.after(hangs.ABORT_SECONDS) is State.HANDING_OVER


def test_only_the_first_try_at_building_prefetches_the_state():
    one, offer = InRound(), StateOffer(address=("host", 1), token="token")
    one.rank.obey(Order(offer=offer))
    counts = []
    for _ in range(2):
        one.rank.exited(137, out_of_memory=True, stack="")
        one.rank.incidents.uncounted.clear()
        one.after(0)
        one.rank.obey(Order(offer=offer, all_present=False))
        counts.append(one.process.send.call_args_list.count(mock.call(offer)))
    assert counts == [1, 1] and one.process.start.call_count == 3


def test_a_snapshot_outlives_a_successor_that_dies_while_building():
    one = InRound(recovery="handover")
    one.rank.obey(Order())
    one.rank.hear(HandedOver(version=VERSION))
    for _ in range(2):
        one.rank.exited(137, out_of_memory=False, stack="")
        assert one.rank.status().version == VERSION
    one.rank.incidents.uncounted.clear()
    one.after(0)
    assert one.process.start.call_args_list[1:] == [mock.call(from_snapshot=True)] * 2
    assert not one.process.drop_snapshot.called
    one.rank.hear(Join(version=VERSION))
    assert one.process.drop_snapshot.called and one.rank.status().handed_over


@pytest.mark.parametrize(("gpus", "at_once"), [(0, ["unblock"]), (1, [])])
def test_on_nccl_only_the_leader_unblocks_even_a_rank_that_is_stopping(gpus, at_once):
    one = InRound(gpus)
    one.rank.stop(save=True)
    one.rank.obey(Order(unblock=False))
    assert one.commands == ["saveAndStop", "abort", *at_once]
    one.rank.obey(Order(unblock=True))
    assert one.commands == ["saveAndStop", "abort", "unblock"]


def test_on_nccl_no_rank_is_killed_until_all_have_handed_over():
    one = InRound(1, "live")
    one.rank.obey(Order(unblock=False))
    one.rank.hear(Aborted(round=1))
    assert not one.rank.status().aborted
    one.rank.hear(HandedOver(version=VERSION))
    assert one.rank.status().aborted and not one.process.kill.called
    one.rank.obey(Order(unblock=True))
    assert one.process.kill.called


def test_nccl_is_not_aborted_while_a_worker_is_out_of_reach():
    one = InRound(1)
    one.rank.obey(Order(all_present=False))
    assert one.commands == ["abort", "handOver"]


def test_a_snapshot_that_keeps_killing_its_reader_is_given_up():
    one = InRound(recovery="handover")
    one.rank.obey(Order())
    one.rank.hear(HandedOver(version=VERSION))
    for _ in range(4):
        one.rank.exited(137, out_of_memory=True, stack="")
        one.rank.incidents.uncounted.clear()
        one.after(60)
    starts = [call.kwargs["from_snapshot"] for call in one.process.start.call_args_list[1:]]
    assert (starts, one.rank.status().version) == ([True, True, True, False], None)


@pytest.mark.parametrize("job_ends", [False, True])
def test_a_rank_that_has_failed_gets_five_seconds_for_its_exit_handlers(job_ends):
    one = InRound()
    one.rank.hear(Raised(reason="Exception", message="", exiting=True))
    if job_ends:
        one.rank.stop(save=True)
    one.after(4)
    one.process.kill.assert_not_called()
    one.after(1)
    one.process.kill.assert_called_once()
