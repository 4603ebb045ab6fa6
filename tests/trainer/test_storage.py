"""Training goes on while its storage does not, says so, and loses no checkpoint."""

import contextlib
import io
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.harness.jobs import paced
from tests.harness.local import same_bits
from tests.harness.s3 import S3Server

STEPS = 1500
UNSHARE = ["unshare", "--map-root-user", "--mount"]


def spec():
    result = paced(STEPS, params={"seconds": 0.2})
    result["train"]["checkpoint"] = {"everySeconds": 1, "keep": 1}
    return result


def endure(run, cause):
    run.wait_for(lambda: run.report().get("reason") == "StorageError", "the trouble to show")
    assert cause in run.report()["message"]
    run.wait_for_step(run.step() + 8)


def test_a_full_disk(start, tmp_path, unavailable):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        unavailable("needs a mount namespace for a small disk")
    (disk := tmp_path / "disk").mkdir()
    mounting = [*UNSHARE, "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', disk]
    run = start(
        spec(), output=disk / "run", prefix=mounting, env={"HURRY": str(tmp_path / "hurry")}
    )
    inside = Path(f"/proc/{run.process.pid}/root{disk}")
    run.wait_for(lambda: list(inside.glob("run/checkpoints/*/manifest.json")), "a checkpoint")

    def fill():
        with contextlib.suppress(OSError), (inside / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        return run.report().get("reason") == "StorageError"

    run.wait_for(fill, "a full disk")
    endure(run, "No space left on device")
    (tmp_path / "hurry").touch()
    run.wait_for_step(STEPS)
    assert list(inside.glob("run/checkpoints/*/manifest.json"))
    run.wait_for(lambda: "StorageError" in run.log, "the terminal to say so")
    (inside / "ballast").unlink()
    assert run.finish().status["failures"] == 0


@pytest.fixture
def s3(tmp_path):
    server = S3Server(tmp_path / "s3")
    try:
        yield server.start()
    finally:
        server.stop()


def test_s3_with_an_outage_a_rival_and_a_resume(start, s3, tmp_path):
    url, hurry = "s3://runs/team/a", {"HURRY": str(tmp_path)}
    run = start(spec(), output=url, env=s3.env)
    run.wait_for(lambda: s3.files.glob("runs/team/a/checkpoints/*/manifest.json"), "a checkpoint")
    rival = start(spec(), output=url, env=s3.env)
    assert "another job is writing" in rival.finish(2).log
    s3.stop()
    endure(run, url)
    s3.start()
    run.wait_for(lambda: run.report().get("reason") == "Training", "the trouble to pass")
    run.process.send_signal(signal.SIGTERM)
    step = run.finish(130).status["progress"]["step"]

    uninterrupted, resumed = (
        start(spec(), env=hurry),
        start(spec(), output=url, env=s3.env | hurry).finish(),
    )
    assert f"resuming from the checkpoint of step {step}\n" in resumed.log
    weights = torch.load(io.BytesIO(s3.files.cat_file("runs/team/a/model.pt")), weights_only=True)
    assert same_bits(weights, uninterrupted.finish().weights())
    assert len(s3.files.glob("runs/team/a/checkpoints/*/manifest.json")) == 1
    assert (
        s3.files.cat_file("runs/team/a/history.jsonl").count(b"validationSamples") == STEPS // 100
    )

    denied = start(spec(), output=url, env=s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}).finish(2)
    assert f"cannot use {url}" in denied.log and "Traceback" not in denied.log
