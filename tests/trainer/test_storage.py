"""Training goes on while its storage does not, says so, and loses no checkpoint."""

import contextlib
import io
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.harness import chaos
from tests.harness.jobs import paced
from tests.harness.local import same_bits

STEPS = 1500
UNSHARE = ["unshare", "--map-root-user", "--mount"]


def spec(**fields):
    result = paced(STEPS, params={"seconds": 0.2}, **fields)
    result["train"]["checkpoint"] = {"everySeconds": 1, "keep": 1}
    return result


def endure(run, cause):
    run.wait_for(lambda: run.report().get("reason") == "StorageError", "the trouble to show")
    assert cause in run.report()["message"]
    run.wait_for_step(run.step() + 8)


@pytest.fixture
def on_a_full_disk(start, tmp_path, unavailable):
    """A run that has saved once, and the root of its disk, which `ballast` has filled since."""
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
    return run, inside


def test_a_full_disk(on_a_full_disk, tmp_path):
    run, inside = on_a_full_disk
    (tmp_path / "hurry").touch()
    run.wait_for_step(STEPS)
    assert list(inside.glob("run/checkpoints/*/manifest.json"))
    run.wait_for(lambda: "StorageError" in run.log, "the terminal to say so")
    (inside / "ballast").unlink()
    assert run.finish().status["failures"] == 0


def test_ctrl_c_on_a_full_disk_keeps_trying_to_save(on_a_full_disk):
    run, inside = on_a_full_disk
    step = run.step()
    run.process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(8)  # longer than a rank gets that has nothing to save
    (inside / "ballast").unlink()
    status = run.finish(130).status
    assert status["progress"]["step"] >= step and not status.get("stepsLost")
    assert f"to resume from step {status['progress']['step']}," in run.log


def test_a_stop_that_cannot_save_says_what_was_lost(on_a_full_disk):
    run, _ = on_a_full_disk
    saved = run.report()["savedStep"]
    run.process.send_signal(signal.SIGINT)
    run.process.send_signal(signal.SIGTERM)  # a second signal ends the grace period
    step = run.finish(130).status["progress"]["step"]
    assert run.status["stepsLost"] == step - saved > 0
    assert f"{step - saved} steps lost, from {step} back to {saved}" in run.log
    assert f"to resume from step {saved}," in run.log


def test_a_slow_last_save_is_waited_for(start):
    run = start(paced(params={"seconds": 0.01}, save_seconds=8))
    run.wait_for_step(5)
    run.process.send_signal(signal.SIGINT)
    step = run.finish(130).status["progress"]["step"]
    assert list(run.output.glob(f"checkpoints/step-{step:09}*/manifest.json"))


def test_storage_that_blocks_is_reported_and_training_goes_on(start, tmp_path):
    hang, hurry, job = tmp_path / "hang", tmp_path / "hurry", spec(save_seconds=0)
    job["train"] |= {"steps": 200, "checkpoint": {"everySteps": 5}, "evaluate": {"everySteps": 5}}
    run = start(job, env={"HANG": str(hang), "HURRY": str(hurry)})
    run.wait_for_step(6)
    hang.touch()
    endure(run, "no answer in")
    assert run.metrics().value("lockstep_storage_error") == 1
    hang.unlink()
    hurry.touch()
    assert run.finish().status["failures"] == 0
    evaluated = [entry["step"] for entry in run.history() if "validationSamples" in entry]
    assert evaluated == list(range(5, 201, 5))


def test_a_folder_that_is_removed_is_written_again(start, tmp_path):
    run = start(spec(), env={"HURRY": str(tmp_path / "hurry")})
    run.wait_for(lambda: run.report().get("savedStep"), "a checkpoint")
    run.output.rename(tmp_path / "gone")
    run.wait_for(lambda: "warning: files were removed from" in run.log, "the warning")
    (tmp_path / "hurry").touch()
    run.finish()
    names = {"run.json", "result.json", "model.pt", "best.pt", "history.jsonl", "checkpoints"}
    assert names <= {path.name for path in run.output.iterdir()}
    assert run.history()[0]["step"] == 1
    assert f"checkpoint of step {STEPS}" in start(spec(), output=run.output).finish().log


def test_files_that_are_truncated_are_written_again_and_a_lost_best_is_named(start, tmp_path):
    job = spec()
    job["train"] |= {"steps": 200}
    run = start(job, env={"HURRY": str(tmp_path / "hurry")})
    run.wait_for(lambda: run.report().get("savedStep"), "a checkpoint")
    for name in ("run.json", "history.jsonl"):
        (run.output / name).write_bytes(b"")
    run.wait_for(lambda: "or damaged while the job ran" in run.log, "the warning")
    (tmp_path / "hurry").touch()
    assert run.finish().history()[0]["step"] == 1
    assert json.loads((run.output / "run.json").read_text())["ranks"] == 1
    (run.output / "best.pt").unlink()
    assert "warning: best.pt of step" in start(job, output=run.output).finish().log


def test_best_weights_that_storage_refused_outlive_their_writer(start, tmp_path):
    # The loss falls, so the first evaluation stays the best and no later one writes best.pt.
    evaluate = {"everySteps": 10, "best": {"metric": "validationLoss", "mode": "max"}}
    job = chaos.spec(30, workers=1, ranks=2, evaluate=evaluate) | {"hangTimeoutSeconds": 0}
    (obstacle := tmp_path / "run/best.pt").mkdir(parents=True)
    kill = {"step": 12, "when": "forward", "how": "kill", "rank": 0}
    uninterrupted = start(job)
    run = start(job, output=obstacle.parent, env=chaos.arm(tmp_path / "faults", [kill]))
    run.wait_for(lambda: run.report().get("lastRecovery"), "the recovery")
    obstacle.rmdir()
    assert json.loads((run.finish().output / "result.json").read_text())["best"]["step"] == 10
    assert same_bits(run.weights("best.pt"), uninterrupted.finish().weights("best.pt"))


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
