import itertools
from datetime import timedelta

import pytest

from lockstep_api.ledger import Failure, Ledger
from lockstep_api.report import Report
from lockstep_api.status import Progress
from lockstep_operator.policy import curve
from lockstep_operator.policy.gang import HOLD_SECONDS
from lockstep_operator.policy.model import Refusal, Why
from tests.policy.world import COMMAND, TRAIN, World, running


def roster(world):
    published = world.rosters[-1]
    members = [(*m.id, "leaving") if m.leaving else m.id for m in published.roster.members]
    return published.leader, members, published.roster.quorum


def test_retries_back_off():
    world, waits = World(backoffLimit=12, **COMMAND), []
    world.settle()
    for _ in range(11):
        world.end(world.live()[0], 1)
        wake_at = world.settle().wake_at or world.now
        waits.append((wake_at - world.now).total_seconds())
        world.settle(waits[-1])
    assert waits == [0, 1, 3, 7, 15, 31, 63, 127, 255, 300, 300]


def test_headway_renews_the_budget():
    world = running(backoffLimit=1, **TRAIN)
    for step, state in [(5, "Recovering"), (6, "Recovering"), (6, "Failed")]:
        world.know(report=Report(job_uid="uid", phase="Training", progress=Progress(step=step)))
        world.run()
        world.settle()
        world.end(world.live()[0], 137)
        world.settle()
        assert world.status.state == state
    assert world.status.failures == 3


@pytest.mark.parametrize(
    ("exits", "culprit"),
    [
        ([{"after": 1}, {"after": 0}], 1),
        ([{"message": "Connection closed by peer"}, {"after": 1}], 1),
        ([{}, {"code": 139}], 1),
        ([{}, {"reason": "OOMKilled", "message": "Broken pipe"}], 1),
        ([{}, {}], 0),
    ],
)
def test_the_first_culprit(exits, culprit):
    world = running(workers=2, **COMMAND)
    for index, exit in enumerate(map(dict, exits)):
        at = world.now + timedelta(seconds=exit.pop("after", 0))
        world.end((index, 0), exit.pop("code", 1), at=at, **exit)
    world.settle()
    world.settle(2)
    assert (world.status.last_failure.worker, world.status.failures) == (culprit, 1)


def test_exiting_0_on_eviction_is_not_success():
    world = running(**COMMAND)
    world.delete((0, 0))
    world.end((0, 0), 0)
    world.settle()
    assert (world.status.state, world.status.disruptions, world.live()) == (
        "Recovering",
        1,
        [(0, 1)],
    )


def test_scaling_a_command_job_restarts_it_once_the_old_workers_have_stopped():
    world = running(**COMMAND)
    world.edit(workers=2)
    world.settle()
    assert world.live() == []
    world.end((0, 0), 143)
    world.settle()
    assert (world.live(), world.status.failures, world.status.disruptions) == (
        [(0, 1), (1, 1)],
        0,
        0,
    )


def test_only_the_lost_worker_is_replaced_and_it_stays_on_the_roster_while_it_runs():
    world = running(workers=3, minWorkers=2, **TRAIN)
    world.delete((0, 0))
    world.settle()
    assert world.live() == [(0, 1), (1, 0), (2, 0)]
    assert roster(world) == ((1, 0), [(0, 0, "leaving"), (1, 0), (2, 0)], 2)
    world.end((0, 0), 143)
    world.run((0, 1), warm=False)
    world.settle()
    assert roster(world) == ((1, 0), [(1, 0), (2, 0)], 2)
    world.run((0, 1))
    world.settle()
    assert roster(world) == ((1, 0), [(1, 0), (2, 0), (0, 1)], 2)
    assert (world.status.state, world.status.failures, world.status.disruptions) == (
        "Running",
        0,
        1,
    )


def test_a_worker_that_is_cut_off_is_replaced_elsewhere_and_never_heard_again():
    world = running(workers=2, **TRAIN)
    world.know(cut_off=frozenset({(0, 0)}))
    world.settle()
    assert world.created[-1].avoid_node == "node" and roster(world) == ((1, 0), [(1, 0)], 2)
    world.know(cut_off=frozenset())
    world.end((0, 0), 0, report=Report(job_uid="uid", phase="Succeeded"))
    world.settle()
    assert (world.status.state, world.status.disruptions) == ("Recovering", 1)


def test_a_job_that_is_scaled_up_trains_on_while_the_newcomer_is_pending():
    world = running(workers=2, **TRAIN)
    world.edit(workers=3)
    world.settle()
    world.change((2, 1), waiting=Why("Unschedulable", "no GPUs"))
    world.settle(10 * HOLD_SECONDS)
    assert (
        world.status.state == "Running" and "on 2 of 3; worker 2: no GPUs" in world.status.message
    )


def test_part_of_a_gang_is_not_held_for_ever():
    world = World(workers=2, **COMMAND)
    world.settle()
    world.run((0, 0))
    world.settle()
    world.settle(HOLD_SECONDS)
    assert world.live() == [] and "only 1 of 2 workers found a node" in world.status.message
    world.end((0, 0), 143)
    world.settle(60)
    assert (world.live(), world.status.failures, world.status.disruptions) == (
        [(0, 1), (1, 1)],
        0,
        0,
    )


def test_reports_count_once_and_in_any_order():
    world, failure = running(**TRAIN), Failure(worker=0, reason="Hang")
    for step, failures in [(9, 2), (4, 1), (9, 2)]:
        ledger, progress = Ledger(process_failures=failures), Progress(step=step, loss=float("nan"))
        world.know(
            report=Report(job_uid="uid", ledger=ledger, progress=progress, last_failure=failure)
        )
        world.settle()
        assert (world.status.failures, world.status.progress.step, world.status.progress.loss) == (
            2,
            9,
            None,
        )


def test_pods_that_crash_together_are_one_incident_however_their_exits_arrive():
    world = running(workers=4, **TRAIN)
    for index in range(4):
        world.end((index, 0), 137, reason="OOMKilled")
        world.settle(1)
    assert (world.status.failures, len(world.live())) == (1, 4)
    world.end(world.live()[0], 137)
    world.settle()
    assert world.status.failures == 2


def test_under_kueue_a_successor_waits_for_its_place_and_a_lost_node_starts_a_new_group():
    world = running(workers=2, scheduling={"provider": "kueue", "queue": "a"}, **TRAIN)
    world.delete((0, 0))
    world.settle()
    assert world.live() == [(1, 0)]
    world.end((0, 0), 143)
    world.settle()
    assert (world.live(), world.status.bookkeeping.gang) == ([(0, 1), (1, 0)], 0)
    world.change((1, 0), node_lost=True)
    world.settle()
    gang = world.status.bookkeeping.gang
    assert world.live() == [(0, gang), (1, gang)] and world.created[-1].avoid_node is None


def spoken(worker=(0, 0), step=5, silent=0):
    stack = Failure(worker=worker[0], reason="Hang", message="train.py, line 9")
    progress = Progress(step=step, loss=worker[0] + 1 / step)
    return Report(
        job_uid="uid", worker=worker, progress=progress, silent_seconds=silent, last_failure=stack
    )


@pytest.mark.parametrize(
    ("timeout", "report", "failures"),
    [
        (10, spoken(silent=9), 0),
        (10, spoken(silent=10), 1),
        (0, spoken(silent=10**6), 0),
        (10, spoken(worker=(0, 7), silent=10), 0),
        (10, spoken(silent=10).model_copy(update={"reason": "Exiting"}), 0),
        (10, None, 0),
    ],
)
def test_a_scripts_silence_is_a_hang_once(timeout, report, failures):
    world = running(hangTimeoutSeconds=timeout, **COMMAND)
    world.know(report=report)
    world.settle(3600)
    assert world.status.failures == failures
    if failures:
        assert world.status.last_failure.message.startswith("train.py, line 9\nno report for 10 s")


def test_a_script_speaks_for_its_figures_but_not_for_the_jobs_result():
    world = running(workers=2, **COMMAND)
    for report, shown in [(spoken(step=8), 8), (spoken((1, 0), 9), 8), (spoken(step=4), 4)]:
        world.know(report=report.model_copy(update={"phase": "Training"}))
        world.settle()
        assert world.status.progress.loss == 1 / shown
    world.end((0, 0), 1, report=spoken().model_copy(update={"phase": "Succeeded"}))
    world.settle()
    world.settle(2)
    assert (world.status.state, world.status.failures) == ("Recovering", 1)


def test_the_loss_curve_stays_small_and_even_and_forgets_steps_done_again():
    points = []
    for step in range(1, 5001):
        points = curve.extended(points, step, 1 / step)
    steps = [step for step, _ in points]
    assert (len(steps), steps[0], steps[-1]) == (curve.MAX_POINTS, 1, 5000)
    assert max(b - a for a, b in itertools.pairwise(steps)) < 3 * 5000 / curve.MAX_POINTS
    assert max(curve.extended(points, 2000, 9)) == (2000, 9)


@pytest.mark.parametrize(
    ("kind", "live"),
    [(TRAIN, [(0, 0), (1, 1)]), (COMMAND, [(0, 1), (1, 1)])],
    ids=["agent", "Recreate"],
)
def test_a_pod_that_installed_other_versions_than_the_first_is_replaced(kind, live):
    world = World(workers=2, requirements=["a"], **kind)
    world.settle()
    world.change((0, 0), pins=["a==1"])
    world.settle()
    world.change((1, 0), pins=["a==2"])
    world.settle()
    assert (world.live(), world.status.bookkeeping.pins) == (live, ["a==1"])
    assert "installed other versions (a==1, a==2)" in world.status.message
    assert (world.status.failures, world.status.disruptions) == (0, 0)


@pytest.mark.parametrize("kind", [TRAIN, COMMAND], ids=["agent", "Recreate"])
def test_only_a_refusal_of_the_first_pods_fails_the_job(kind):
    refusal = Refusal(Why("Rejected", "a webhook says no"), is_invalid=True)
    new, world = World(**kind), running(workers=2, **kind)
    del world.workers[0, 0]
    for one in (new, world):
        one.know(refusal=refusal)
        one.settle(60)
    assert (new.status.state, world.status.state) == ("Failed", "Recovering")
    assert "a webhook says no" in world.status.message


def test_a_preemption_counts_once_however_its_pods_are_seen_and_the_next_counts_again():
    world = running(workers=3, **TRAIN)
    for index, seconds, disruptions in [(0, 0, 1), (1, 2, 1), (2, 600, 2)]:
        world.change(
            (index, 0), disruption=Why("WorkloadEvicted", "for a better one"), preempted=True
        )
        world.settle(seconds)
        assert world.status.disruptions == disruptions
    assert "the job was preempted (WorkloadEvicted): for a better one" in world.status.message


def test_a_queued_job_has_the_schedulers_words_until_its_deadline():
    world = World(
        scheduling={"provider": "kueue", "queue": "nope"}, startDeadlineSeconds=9, **TRAIN
    )
    world.settle()
    world.know(queue_message="LocalQueue nope doesn't exist")
    world.settle()
    assert (world.status.reason, world.status.message) == (
        "Queued",
        "LocalQueue nope doesn't exist",
    )
    world.settle(9)
    assert world.status.message.endswith("(9): LocalQueue nope doesn't exist")


def test_the_cause_of_a_wait_outlasts_the_steps_that_the_leavers_still_take():
    world = running(workers=2, **TRAIN)
    world.know(report=Report(job_uid="uid", phase="Training"))
    world.delete((0, 0))
    world.settle()
    assert world.status.state == "Running"
    world.end((0, 0), 143)
    world.settle()
    assert world.status.message.startswith("worker 0 was lost (Deleted)")


@pytest.mark.parametrize(
    ("logs", "reason"),
    [
        (["ModuleNotFoundError: No module named 'a'\nChildFailedError"] * 2, "StartupError"),
        (["ImportError: a", "ImportError: b"], "BackOff"),
        (["no flash_attn (ImportError: a)\nImportError: a\nConnectionError: b"] * 2, "BackOff"),
        (["RuntimeError: CUDA out of memory"] * 2, "BackOff"),
    ],
)
def test_code_that_twice_cannot_be_loaded_is_not_tried_again(logs, reason):
    world = running(**COMMAND)
    for log in logs:
        world.run()
        world.end(world.live()[0], 1, message=log)
        world.settle()
    assert world.status.reason == reason
