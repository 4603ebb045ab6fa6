"""The ways through a fault, and their deadlines, on a clock that the test moves."""

from unittest import mock

import pytest

from lockstep.agent import hangs
from lockstep.agent.failures import Exit
from lockstep.agent.ports import World
from lockstep.agent.rank import State, way_after
from lockstep.agent.supervisor import Supervisor
from lockstep.protocol import rank_messages as said
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import Order, Place, Round, Summary
from lockstep.protocol.snapshots import Endpoint, Snapshot, StateVersion
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger
from lockstep_api.report import Report

VERSION = StateVersion(5, False, 1)
SNAPSHOT = Snapshot("id", VERSION, 1)
KILLED = Exit(137)


def job(gpus=0, recovery="inPlace", ranks=1):
    spec = {"gpusPerWorker": gpus} | ({"train": {"recovery": recovery}} if recovery else {})
    return Assignment(
        name="job", namespace="ns", uid="uid", processes=ranks, durable=True, spec=spec
    )


class InRound:
    """A worker whose ranks are all waiting for their peers. With no `recovery`, of a script."""

    def __init__(self, gpus=0, recovery="inPlace", ranks=1, *, is_sharded=False):
        self.now, self.processes = 1, []
        self.cache = mock.Mock(held=[], drop=self._drop, endpoint=Endpoint())
        processes = mock.Mock(start=self._start, count=ranks, is_warm=True, free_port=lambda: 1)
        world = World(processes, self.cache, mock.Mock(status=None), mock.Mock())
        summary = Summary(report=Report(job_uid="uid"))
        facts = {"ledger": Ledger(), "hang_timeout": 600, "step": 5, "summary": summary}
        owner = mock.Mock(job=job(gpus, recovery, ranks), node="", may_move=False, **facts)
        self.supervisor = Supervisor(owner, (0, 0), world, lambda: self.now)
        self.supervisor.tick()
        self.hear_all(said.Join(is_sharded=is_sharded))
        self.enter_round(1)
        self.hear_all(said.Join(is_sharded=is_sharded)) if not recovery else None
        self.process, self.beat = self.processes[0], self.processes[0].heartbeat

    def _start(self, *_):
        beat = Heartbeat(activity=Activity.WAITING_FOR_PEERS, beat_at=self.now, step=5)
        self.processes.append(mock.Mock(heartbeat=beat, is_stopped=lambda: False))
        return self.processes[-1]

    def _drop(self, is_unwanted):
        self.cache.held = [one for one in self.cache.held if not is_unwanted(one)]

    def enter_round(self, number):
        round = Round(number=number, generation=0, size=1, writer=0, host="", state=SNAPSHOT)
        me = Place(0, self.supervisor.status().join_number)
        self.supervisor.obey(Order(running=number, round=round, place=me))

    def hear_all(self, message):
        for process in self.processes[:]:
            self.supervisor.hear(process, message)

    def hand_over(self):
        self.supervisor.hear(self.process, said.Frozen(VERSION))
        self.cache.held = [SNAPSHOT]
        self.supervisor.hear(self.process, said.HandedOver())

    def after(self, seconds):
        self.now += seconds
        self.supervisor.tick()
        return self.supervisor.ranks[0].state

    def sent(self, kind, process=None):
        messages = [call.args[0] for call in (process or self.process).send.call_args_list]
        return [message for message in messages if isinstance(message, kind)]

    @property
    def commands(self):
        return [command.verb for command in self.sent(said.Command)]

    @property
    def writers(self):
        return [bool(self.sent(said.WriteSnapshot, one)) for one in self.processes]


@pytest.mark.parametrize(
    ("recovery", "gpus", "after_a_fault", "after_a_pause"),
    [
        ("live", 0, "inPlace", "inPlace"),
        ("live", 1, "handover", "handover"),
        ("inPlace", 1, "inPlace", "inPlace"),
        ("handover", 0, "handover", "inPlace"),
        ("handover", 1, "handover", "handover"),
        ("checkpoint", 0, "checkpoint", "inPlace"),
        ("checkpoint", 1, "checkpoint", "handover"),
        (None, 0, "handover", "handover"),
    ],
)
def test_the_first_way(recovery, gpus, after_a_fault, after_a_pause):
    ways = [way_after(job(gpus, recovery), planned=planned) for planned in (False, True)]
    assert ways == [after_a_fault, after_a_pause]


def test_in_place_falls_back_to_hand_over_and_that_to_the_checkpoint():
    one = InRound()
    one.supervisor.obey(Order())
    assert one.after(hangs.ABORT_SECONDS - 1) is State.ABORTING
    assert one.after(1) is State.FREEZING
    one.supervisor.hear(one.process, said.Frozen(VERSION))
    one.beat.copied_at = one.now + 20
    assert one.after(20 + hangs.COPY_SECONDS - 1) is State.FROZEN
    assert one.after(1) is State.EXITING
    one.supervisor.exited(one.process, KILLED)
    assert one.commands == ["abort", "unblock", "freeze"]
    assert (one.supervisor.status().version, one.supervisor.failures.uncounted) == (None, [])


def test_a_rank_at_work_has_no_deadline_but_an_abort_that_blocks_has():
    one = InRound()
    one.beat.activity = Activity.WORKING
    one.supervisor.obey(Order())
    assert one.after(100) is State.ABORTING
    one.beat.abort_began_at = one.now
    assert one.after(hangs.ABORT_SECONDS) is State.FREEZING


@pytest.mark.parametrize("recovery", ["handover", None], ids=["recipe", "script"])
def test_a_worker_keeps_one_copy_from_its_furthest_rank_that_can_write_it(recovery):
    one = InRound(recovery=recovery, ranks=4)
    one.supervisor.obey(Order())
    for process, step in zip(one.processes, (4, 5, 5, 5), strict=True):
        assert not any(one.writers)
        one.supervisor.hear(process, said.Frozen(VERSION._replace(step=step)))
    assert one.writers == [False, True, False, False]
    one.supervisor.exited(one.processes[1], KILLED)
    assert not any(process.kill.called for process in one.processes)
    one.cache.held = [SNAPSHOT]
    one.supervisor.hear(one.processes[2], said.HandedOver())
    assert one.writers[:4] == [False, True, True, False]
    assert [process.kill.called for process in one.processes[:4]] == [True, False, True, True]


@pytest.mark.parametrize("is_planned", [False, True])
def test_a_sharded_rank_is_read_only_if_no_collective_can_hold_its_device(is_planned):
    one = InRound(recovery="live", ranks=2, is_sharded=True)
    one.supervisor.obey(Order(running=1, pause=is_planned))
    one.supervisor.obey(Order())
    one.hear_all(said.Frozen(VERSION))
    asked = [
        r.with_common for process in one.processes for r in one.sent(said.WriteSnapshot, process)
    ]
    assert asked == ([True, False] if is_planned else [])


def test_only_the_first_try_at_building_prefetches_the_state():
    one, counts = InRound(), []
    for _ in range(2):
        one.supervisor.exited(one.processes[-1], Exit(137, is_out_of_memory=True))
        one.supervisor.failures.uncounted.clear()
        one.supervisor.obey(Order(fetch=SNAPSHOT))
        counts.append(one.cache.fetch.call_count)
        one.supervisor.obey(Order())
        one.after(5)
    assert counts == [1, 1] and len(one.processes) == 3


@pytest.mark.parametrize(("gpus", "at_once"), [(0, ["unblock"]), (1, [])])
def test_on_nccl_only_the_leader_unblocks_even_a_rank_that_is_stopping(gpus, at_once):
    one = InRound(gpus)
    one.supervisor.stop(save=True)
    one.supervisor.obey(Order(unblock=False))
    assert one.commands == ["abort", *at_once]
    one.supervisor.obey(Order(unblock=True))
    assert one.commands == ["abort", "unblock"]


@pytest.mark.parametrize("recovery", ["live", None], ids=["recipe", "script"])
def test_on_nccl_no_rank_is_killed_until_all_have_handed_over(recovery):
    one = InRound(1, recovery)
    one.supervisor.obey(Order(unblock=False))
    one.supervisor.hear(one.process, said.Aborted(round=1))
    assert not one.supervisor.status().is_safe
    one.hand_over()
    assert one.supervisor.status().is_safe and not one.process.kill.called
    one.supervisor.obey(Order(unblock=True))
    assert one.process.kill.called


def test_nccl_is_not_aborted_while_a_worker_is_out_of_reach():
    one = InRound(1)
    one.supervisor.obey(Order(all_present=False))
    assert one.commands == ["abort", "freeze"]


@pytest.mark.parametrize(
    ("activity", "kept"), [(Activity.BUILDING, [1, 1, 1]), (Activity.RESTORING, [1, 1, 0])]
)
def test_a_snapshot_is_given_up_only_if_it_keeps_killing_its_reader(activity, kept):
    one, held = InRound(recovery="handover"), []
    one.supervisor.obey(Order())
    one.hand_over()
    one.supervisor.exited(one.process, KILLED)
    for _ in kept:
        one.processes[-1].heartbeat.activity = activity
        one.supervisor.exited(one.processes[-1], Exit(137, is_out_of_memory=True))
        one.supervisor.failures.uncounted.clear()
        one.after(60)
        held.append(len(one.supervisor.status().snapshots))
    assert held == kept


@pytest.mark.parametrize("job_ends", [False, True])
def test_a_rank_that_has_failed_gets_five_seconds_for_its_exit_handlers(job_ends):
    one = InRound()
    one.supervisor.hear(one.process, said.Exiting(said.Raised("Exception", "")))
    if job_ends:
        one.supervisor.stop(save=True)
    one.after(4)
    one.process.kill.assert_not_called()
    one.after(1)
    one.process.kill.assert_called_once()


def test_ranks_that_fail_to_load_a_snapshot_together_use_up_one_try():
    one = InRound(recovery="handover", ranks=3)
    one.cache.held = [SNAPSHOT]
    one.hear_all(said.LoadFailed())
    assert one.cache.held == [SNAPSHOT]


def test_a_snapshot_that_arrives_after_a_later_round_has_its_state_is_dropped():
    one = InRound()
    one.supervisor.obey(Order(running=2, is_restored=True))
    one.cache.held = [SNAPSHOT]
    one.after(1)
    assert one.cache.held == []


def test_a_scripts_helpers_are_forgotten_once_they_have_ended():
    one = InRound(recovery=None)
    one.supervisor.adopt(helper := mock.Mock(heartbeat=Heartbeat()), 0, 1)
    assert len(one.supervisor.ranks) == 2
    one.supervisor.disconnected(helper)
    assert [rank.process for rank in one.supervisor.ranks] == [one.process]


@pytest.mark.parametrize(
    ("gpus", "has_heard", "state"),
    [(1, False, State.EXITING), (1, True, State.FREEZING), (0, False, State.FREEZING)],
)
def test_on_a_gpu_a_rank_that_keeps_the_gil_does_not_hold_up_the_others(gpus, has_heard, state):
    one = InRound(gpus, "handover")
    one.beat.activity = Activity.WORKING
    one.supervisor.obey(Order())
    one.beat.heard_at = one.now * has_heard
    assert one.after(hangs.COPY_SECONDS - 1) is State.FREEZING
    assert one.after(1) is state


def test_a_worker_that_is_stopping_waits_for_a_copy_while_that_moves():
    one = InRound(recovery=None)
    one.supervisor.stop(save=True)
    for _ in range(100):
        one.beat.copied_at = one.now
        assert one.after(1) is State.FREEZING
    assert one.after(5) is State.EXITING


def test_the_leader_is_asked_only_about_shards_that_are_elsewhere():
    one = InRound(recovery="live", ranks=2, is_sharded=True)
    own, other = (Snapshot(str(shard), VERSION, 1, shard, 2) for shard in range(2))
    one.cache.held = [own]
    for shard in range(2):
        one.supervisor.hear(one.process, said.Locate(shard, number=shard))
    assert one.supervisor.status().wanted_shards == [1]
    one.supervisor.obey(Order(running=1, parts=[other]))
    assert one.sent(said.Reply) == [said.Reply(0, own), said.Reply(1, other)]
    # The leader does not say the same twice.
    one.supervisor.hear(one.processes[1], said.Locate(1))
    assert one.sent(said.Reply, one.processes[1]) == [said.Reply(0, other)]
    assert one.supervisor.status().wanted_shards == []
