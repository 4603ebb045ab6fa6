"""A state that takes long to move, or for which the pod's memory has no room."""

import os
import signal
import sys

import pytest

from tests.harness import chaos, large
from tests.harness.jobs import source

MEBIBYTES, STEPS = 48, 12
SOAK = pytest.mark.soak
FSDP = {"strategy": {"name": "fsdp"}}


@pytest.fixture
def job(start, tmp_path):
    def job(name, kind, fields, settings=(), save_seconds=1, **variables):
        (folder := tmp_path / name).mkdir()
        spec = large.spec(kind, MEBIBYTES, STEPS, save_seconds, python=sys.executable, **fields)
        spec["files"]["sitecustomize.py"] = source("as_if_large")["as_if_large.py"]
        variables |= {"PYTHONPATH": ".:$(PYTHONPATH)", "SHARED": folder}
        spec["env"] = [{"name": name, "value": str(value)} for name, value in variables.items()]
        return start(spec | dict(settings)), folder

    return job


def finish_with_a_kill(run, folder, timeout=240):
    run.wait_for(lambda: len(chaos.commits(folder)) >= 10, "five steps", timeout)
    os.kill(chaos.commits(folder)[-1][0], signal.SIGKILL)
    (folder / "hurry").touch()
    status = run.finish(timeout=timeout).status
    assert (status["failures"], status["disruptions"], run.log.count("recovered ")) == (1, 0, 1)
    assert status["lastRecovery"]["way"] != "checkpoint" and "Error" not in run.log
    assert list(run.output.glob(f"checkpoints/step-{STEPS:09}*/manifest.json"))
    return status


def uninterrupted(job, kind, fields):
    run, folder = job("uninterrupted", kind, fields)
    run.finish()
    return large.sums(folder)


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    ("kind", "fields", "gigabytes"),
    [
        pytest.param("script", {}, 6, id="script"),
        pytest.param("script", {}, 100, id="script of 100 GB", marks=SOAK),
        pytest.param("recipe", {}, 100, id="recipe of 100 GB", marks=SOAK),
        pytest.param("recipe", FSDP, 100, id="fsdp of 100 GB", marks=SOAK),
    ],
)
def test_one_fault_causes_one_recovery_however_long_a_copy_takes(job, kind, fields, gigabytes):
    """Each timeout is far shorter than a copy."""
    timeouts = {"hangTimeoutSeconds": 2 + gigabytes // 10, "heartbeatTimeoutSeconds": 5}
    slowdown = gigabytes * 1e9 / (MEBIBYTES * 2**20)
    run, folder = job("slow", kind, fields, timeouts, 10**6, SLOWDOWN=slowdown, STEP_SECONDS=0.2)
    status = finish_with_a_kill(run, folder, 24 * gigabytes + 120)
    assert status["lastRecovery"]["seconds"] > gigabytes / 4
    assert fields or status["stepsLost"] == 0


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        pytest.param("script", {}, id="script", marks=SOAK),
        pytest.param("recipe", {}, id="recipe"),
        pytest.param("recipe", FSDP, id="fsdp", marks=SOAK),
    ],
)
def test_with_no_room_in_memory_the_copies_go_through_the_disk(job, kind, fields):
    run, folder = job("cramped", kind, fields, FREE_BYTES=0, STEP_SECONDS=0.3)
    status = finish_with_a_kill(run, folder)
    assert "go through the disk" in run.log and status["protection"]["protected"]
    assert large.sums(folder) == uninterrupted(job, kind, fields) != []


@pytest.mark.parametrize("kind", ["script", pytest.param("recipe", marks=SOAK)])
def test_with_no_room_anywhere_the_status_says_how_much_is_missing_and_training_goes_on(job, kind):
    nowhere = {"FREE_BYTES": 0, "LOCKSTEP_SPILL_DIR": "/dev/shm", "STEP_SECONDS": 0.2}
    status = job("full", kind, {}, **nowhere)[0].finish().status
    assert (status["failures"], status["protection"]["protected"]) == (0, False)
    # Three copies and the margin.
    assert "need 273 MiB more" in status["protection"]["message"]
