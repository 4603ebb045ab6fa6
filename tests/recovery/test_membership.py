"""Workers come and go."""

import contextlib
import signal

import psutil

from tests.harness.jobs import paced


def test_an_elastic_job_trains_on_at_each_size(live):
    job = live(paced(params={"seconds": 0.02}, workers=2, minWorkers=1))
    job.trains_on(2)
    survivor = job.worker(1)

    leader = psutil.Process(job.worker(0).process.pid)
    # The agent first, or it could count the death of its rank as a failure of its own.
    for process in [leader, *leader.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.trains_on(1, asking=1)
    job.trains_on(2, asking=1)
    metrics = job.metrics(1)
    assert (
        metrics.value("lockstep_recoveries_total") == metrics.value("lockstep_failures_total") == 1
    )
    assert metrics.value("lockstep_recovery_seconds_total") > 0

    # A frozen agent stands for a node that is cut off: it closes no connection.
    frozen = job.worker(0)
    psutil.Process(frozen.process.pid).send_signal(signal.SIGSTOP)
    job.wait_for(
        lambda: job.status.disruptions == 1 and job.worker(0) is not frozen, "a replacement"
    )
    job.trains_on(2)

    assert job.worker(1) is survivor and job.status.failures == 1
    assert job.steps == sorted(job.steps) and job.notices == set()
    assert job.metrics(1).value("lockstep_steps_lost_total") == 0


def test_scaling_restarts_nobody_and_counts_nothing(live, tmp_path):
    job = live(paced(params={"seconds": 0.02}))
    job.trains_on(1)
    first = job.worker(0)
    for size in (2, 1):
        job.scale(size)
        job.trains_on(size)
    job.wait_for(
        lambda: list(tmp_path.glob("checkpoints/*/manifest.json")), "a checkpoint for the leaver"
    )
    assert job.worker(0) is first and job.notices == set()
    assert (job.status.failures, job.status.disruptions) == (0, 0)
    assert job.metrics().value("lockstep_recoveries_total") == 0


def test_a_fixed_size_job_trains_on_with_a_leaver_until_its_successor_is_warm(live):
    job = live(paced(params={"seconds": 0.02}, workers=2))
    job.trains_on(2)
    leaver = job.worker(0)
    leaver.process.terminate(120)
    job.wait_for(lambda: job.worker(0) is not leaver, "a successor")
    step = job.steps[-1]
    job.wait_for(lambda: job.worker(0).warm, "its warm-up")
    assert job.steps[-1] > step + 20
    job.wait_for(lambda: leaver.process.exit, "the leaver's exit")
    job.trains_on(2)
    assert (leaver.process.exit.code, job.status.failures, job.status.disruptions) == (143, 0, 1)


def test_a_lone_worker_counts_the_steps_that_it_loses(live):
    job = live(paced(params={"seconds": 0.02}))
    job.trains_on(1)
    reached = job.steps[-1]
    (rank,) = psutil.Process(job.worker(0).process.pid).children(recursive=True)[2:]
    rank.kill()
    job.wait_for(lambda: job.metrics().value("lockstep_recoveries_total") == 1, "the recovery")
    assert job.metrics().value("lockstep_steps_lost_total") >= reached


def test_a_fixed_job_never_trains_on_more_ranks_when_two_workers_leave_in_turn(live, tmp_path):
    spec = paced(params={"seconds": 0.02, "sizes": str(tmp_path / "sizes")}, workers=3)
    job = live(spec)
    job.trains_on(3)
    leavers = [job.worker(0), job.worker(1)]
    for leaver in leavers:
        leaver.process.terminate(120)
        job.wait_for(lambda old=leaver: job.worker(old.index) is not old, "a successor")
    job.wait_for(lambda: all(leaver.process.exit for leaver in leavers), "the leavers' exits")
    job.trains_on(3)
    assert set((tmp_path / "sizes").read_text().split()) == {"3"}
