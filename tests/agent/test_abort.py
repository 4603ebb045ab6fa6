"""When a rank may break off its collectives, and when its process must go instead."""

from unittest import mock

import pytest

from lockstep.agent import hangs
from lockstep.agent.slot import Slot
from lockstep.protocol import Command, Join, Order, Round, Seat
from lockstep.pulse import Activity
from lockstep_api.job import Assignment, Job
from lockstep_api.spec import Spec
from tests.harness.jobs import train


def seated_slot(gpus):
    spec = Spec.model_validate({"gpusPerWorker": gpus, "train": train()})
    assignment = Assignment.of(Job("job", "default", "uid", spec), durable=True)
    slot = Slot(mock.Mock(), assignment, (0, 0), 0)
    slot._process = process = mock.Mock()
    slot._join(Join())
    round = Round(number=1, generation=1, size=1, source=0, receivers=[], writer=0, host="")
    slot.obey(Order(running=1, round=round, seats=[Seat((0, 0), 0, slot._standing.ticket)]))
    return slot, process


def commands(process):
    sent = [call.args[0] for call in process.channel.send.call_args_list]
    return [message.verb for message in sent if isinstance(message, Command)]


@pytest.mark.parametrize(("gpus", "at_once"), [(0, ["unblock"]), (1, [])])
def test_on_nccl_only_the_leader_unblocks_even_a_rank_that_is_stopping(gpus, at_once):
    slot, process = seated_slot(gpus)
    slot.stop(save=True)
    slot.obey(Order(unblock=False))
    assert commands(process) == ["saveAndStop", "abort", *at_once]
    slot.obey(Order(unblock=True))
    assert commands(process) == ["saveAndStop", "abort", "unblock"]


@pytest.mark.parametrize(
    ("gpus", "unblocked", "killed"), [(1, True, True), (1, False, False), (0, True, False)]
)
def test_a_gpu_rank_whose_peers_aborted_while_it_was_cut_off_is_replaced(gpus, unblocked, killed):
    slot, process = seated_slot(gpus)
    slot.note_reconnection()
    slot.obey(Order(unblock=unblocked))
    assert process.kill.called == killed


@pytest.mark.parametrize(
    ("activity", "owed", "aborting", "timeout", "missed"),
    [
        (Activity.WAITING_FOR_PEERS, 30, 0, 600, True),
        (Activity.WAITING_FOR_PEERS, 29, 0, 0, False),
        (Activity.WAITING_FOR_PEERS, 10, 0, 2, True),
        (Activity.WAITING_FOR_PEERS, 9, 0, 2, False),
        (Activity.WORKING, 999, 0, 600, False),
        (Activity.WORKING, 30, 30, 0, True),
    ],
)
def test_an_abort_has_a_deadline(activity, owed, aborting, timeout, missed):
    vitals = hangs.Vitals(activity, 1, 999, 0, owed, aborting)
    assert hangs.missed_abort(vitals, timeout) == missed
