"""Workers come and go. These use the driver directly, since only it can edit a running job."""

import asyncio
import signal
import threading

import psutil
import pytest

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_operator.local.driver import LocalDriver
from tests.harness import web
from tests.harness.jobs import paced
from tests.harness.waiting import wait_for


class LiveJob:
    def __init__(self, folder, spec):
        self.driver = LocalDriver(
            Job("job", "default", "uid", Spec.model_validate(spec)), str(folder), self
        )
        self.notices, self.steps, self.lines = set(), [0], []
        self.thread = threading.Thread(target=lambda: asyncio.run(self.driver.run()))
        self.thread.start()

    def output(self, worker, line):
        self.lines.append(line)

    def update(self, status, events, notices):
        self.notices.update(notices)
        self.steps.append(status.progress.step if status.progress else 0)

    @property
    def status(self):
        return self.driver.job.status

    def worker(self, index):
        return max(
            (w for w in list(self.driver.workers.values()) if w.index == index),
            key=lambda w: w.incarnation,
        )

    def metrics(self, index=0):
        return web.Metrics(web.get(self.worker(index).http_port, "/metrics")[1])

    def scale(self, workers):
        self.driver.job.spec = self.driver.job.spec.model_copy(update={"workers": workers})

    def wait_for(self, check, what):
        wait_for(check, what, 90, lambda: f"{self.status.to_json()}\n{self.lines}")

    def trains_on(self, ranks, asking=0):
        self.wait_for(lambda: self.driver.workers, "a worker")
        self.wait_for(
            lambda: self.metrics(asking).value("lockstep_ranks") == ranks, f"{ranks} ranks"
        )
        step = self.steps[-1]
        self.wait_for(lambda: self.steps[-1] > step + 5, "headway")


@pytest.fixture
def live(tmp_path):
    jobs = []
    yield lambda spec: jobs.append(LiveJob(tmp_path, spec)) or jobs[-1]
    for job in jobs:
        job.driver.interrupt()
        job.driver.interrupt()
        job.thread.join()


def test_an_elastic_job_trains_on_at_each_size(live):
    job = live(paced(params={"seconds": 0.02}, workers=2, minWorkers=1))
    job.trains_on(2)
    survivor = job.worker(1)

    leader = psutil.Process(job.worker(0).process.pid)
    for process in [*leader.children(recursive=True), leader]:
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
