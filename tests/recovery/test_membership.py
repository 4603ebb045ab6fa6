"""Workers come and go."""

import contextlib
import json
import signal

import psutil
import pytest

from lockstep_operator.policy import replacement
from tests.harness import scripts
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
    family = psutil.Process(job.worker(0).process.pid).children()
    (rank,) = (process for process in family if process.name() == "trainer-rank0")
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


@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=pytest.mark.soak), "fsdp", "script"])
def test_a_spare_takes_a_lost_workers_place_and_is_itself_replaced(live, kind):
    if kind == "script":
        slowly = [{"name": "PAUSE", "value": "0.05"}, {"name": "EPOCHS", "value": "9999"}]
        spec = scripts.spec("sharded.py", workers=2, env=slowly)
    else:
        spec = paced(workers=2)
        spec["train"]["strategy"] = {"name": kind}
    job = live(spec | {"spares": 1})
    job.trains_on(2)
    job.wait_for(lambda: job.status.spares == 1, "a warm spare")
    (spare,) = (w for w in map(job.worker, range(3)) if not is_training(w))
    lost = job.worker((spare.index + 1) % 3)
    lost.process.kill()
    job.wait_for(lambda: job.status.last_recovery, "the recovery")
    job.wait_for(
        lambda: job.worker(lost.index) is not lost and job.status.spares == 1, "a new spare"
    )
    job.trains_on(2, asking=spare.index)
    assert not is_training(job.worker(lost.index)) and is_training(spare)
    # With sharded state, the steps of a few tenths of a second are done again.
    assert job.status.workers == 2 and job.status.steps_lost <= (0 if kind == "ddp" else 20)
    assert job.metrics(spare.index).value("lockstep_spares") == 1
    assert job.metrics(spare.index).value("lockstep_survives_node_loss") == 0  # one machine


def is_training(worker):
    """Only a rank that is in a process group has TCP connections."""
    family = psutil.Process(worker.process.pid).children(recursive=True)
    return any(one.net_connections("tcp") for one in family)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "script"])
def test_survivors_that_are_evicted_while_they_wait_save_first(live, kind, monkeypatch, tmp_path):
    """As KAI does to a gang that has been short of a pod for 60 s."""
    if kind == "script":
        slowly = [{"name": "PAUSE", "value": "0.05"}, {"name": "EPOCHS", "value": "9999"}]
        spec = scripts.spec("plain.py", workers=2, env=slowly)
    else:
        spec = paced(workers=2)
        spec["train"]["strategy"] = {"name": kind}
    job = live(spec)
    job.trains_on(2)
    writer, survivor = job.worker(0), job.worker(1)
    monkeypatch.setattr(replacement, "may_create", lambda _: set())  # no successor finds a node
    writer.process.kill()
    job.wait_for(lambda: job.status.state == "Recovering" and job.status.workers == 1, "the loss")
    step = job.steps[-1]
    survivor.process.terminate(120)
    job.wait_for(lambda: survivor.process.exit, "the survivor's exit")
    (saved,) = tmp_path.glob("checkpoints/*/manifest.json")
    assert json.loads(saved.read_text())["step"] >= step - (20 if kind == "fsdp" else 0)
