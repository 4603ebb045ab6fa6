"""Every lost step and every warning reaches the status and an Event, once."""

import pytest

from lockstep_api.ledger import Ledger
from lockstep_api.report import Report
from lockstep_api.status import Progress, Recovery
from tests.policy.world import TRAIN, running


def report(step, **fields):
    return Report(
        **{"job_uid": "uid", "phase": "Training", "progress": Progress(step=step)} | fields
    )


def told(world, reason):
    """The messages of such Events, until the policy comes to rest."""
    messages = []
    for _ in range(5):
        decision = world.decide()
        for action in decision.actions:
            world.apply(action)
        messages += [event.message for event in decision.events if event.reason == reason]
    return messages


def suspended(*, durable, last):
    world = running(**TRAIN)
    world.know(durable=durable, report=report(2040, saved_step=2000))
    world.settle()
    world.edit(suspend=True)
    world.know(report=None)
    assert told(world, "StepsLost") == []
    (id,) = world.workers
    world.end(id, 143 if last else 137, report=last and report(2049, phase="Left", **last))
    return world


FULL = {"saved_step": 2000, "reason": "StorageError", "message": "the disk is full"}


@pytest.mark.parametrize(
    ("durable", "last", "lost", "cause"),
    [
        (False, {"saved_step": 0}, 2049, "from 2049 back to 0: without spec.storage"),
        (True, FULL, 49, "from 2049 back to 2000: the disk is full"),
        (True, None, 40, "from 2040 back to 2000: a worker was killed before it had saved"),
        (True, {"saved_step": 2049}, 0, None),
    ],
)
def test_a_suspension_says_what_it_lost(durable, last, lost, cause):
    world = suspended(durable=durable, last=last)
    events, status = told(world, "StepsLost"), world.status
    assert (status.state, status.steps_lost, len(events)) == ("Suspended", lost, bool(lost))
    for text in (*events, status.message):
        assert f"{lost} steps lost, {cause}" in text if lost else "lost" not in text


def test_a_loss_is_not_counted_again_when_the_agents_find_it_too():
    world = suspended(durable=False, last={"saved_step": 0})
    world.settle()
    world.edit(suspend=False)
    world.settle()
    world.run()
    world.know(report=report(1, ledger=Ledger(steps_lost=2049)))
    assert (told(world, "StepsLost"), world.status.steps_lost) == ([], 2049)
    assert world.status.progress.step == 1


def test_a_preempted_job_without_storage_says_that_it_started_over():
    world = running(**TRAIN)
    world.know(durable=False, report=report(2049))
    world.settle()
    world.know(report=report(1, ledger=Ledger(steps_lost=2049)))
    assert told(world, "StepsLost") == [
        "2049 steps lost: without spec.storage there is no checkpoint"
    ]
    assert world.status.steps_lost == 2049 and "2049 steps lost so far" in world.status.message


def test_a_step_that_had_no_second_copy_yet_is_not_blamed_on_storage():
    world = running(**TRAIN)
    recovery = Recovery(way="handover", step=9, steps_lost=1, seconds=1)
    ledger = Ledger(steps_lost=1, recoveries=1)
    world.know(durable=False, report=report(10, ledger=ledger, last_recovery=recovery))
    assert told(world, "StepsLost") == [
        "1 step lost: the fault came before the state had been copied to another worker"
    ]


def test_a_warning_is_one_event_and_a_notice_is_none():
    world = running(**TRAIN)
    world.know(report=report(1, notices=["found 2 images", "warning: no count"]))
    assert told(world, "TrainerWarning") == ["no count"]


def test_a_job_with_no_worker_is_not_training_whatever_the_last_report_says():
    world = running(**TRAIN)
    world.know(report=report(5))
    assert world.settle().status.state == "Running"
    world.workers.clear()
    assert (world.settle().status.state, world.status.workers) == ("Recovering", 0)


def test_a_job_that_has_failed_says_so_while_its_workers_save():
    world = running(**TRAIN)
    world.know(report=report(7, phase="Failed", reason="BadInput", message="a corrupt image"))
    world.settle()
    assert world.status.reason == "Stopping" and "failed (BadInput)" in world.status.message
