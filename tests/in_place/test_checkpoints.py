"""Lockstep writes the checkpoints of a script that calls `lockstep.resume`."""

import signal

import pytest
import torch

from tests.harness import chaos, scripts
from tests.harness.local import Run, same_bits
from tests.harness.scripts import inline
from tests.harness.snapshots import read_checkpoint

SLOWLY = {"PAUSE": "0.5"}


def spec(weights):
    env = [{"name": "WEIGHTS", "value": str(weights)}, {"name": "EPOCHS", "value": "4"}]
    return scripts.spec("plain.py", workers=2, env=env)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    run = Run(folder, spec(folder / "model.pt"))
    try:
        run.finish()
    finally:
        run.close()
    return torch.load(folder / "model.pt")


def test_sigterm_saves_the_last_step_to_s3_and_a_new_job_goes_on(start, s3, tmp_path, expected):
    job, url, env = spec(tmp_path / "model.pt"), "s3://runs/a", s3.env | chaos.arm(tmp_path / "log")
    run = start(job, output=url, env=env | SLOWLY)
    run.wait_for_step(3)
    run.process.send_signal(signal.SIGTERM)
    assert run.finish(130).status["stepsLost"] == 0
    assert "resuming from the checkpoint" in start(job, output=url, env=env).finish().log
    assert chaos.redone(tmp_path / "log") == []
    assert same_bits(torch.load(tmp_path / "model.pt"), expected)


def test_after_the_loss_of_everything_the_newest_sound_checkpoint_is_used(
    start, tmp_path, expected
):
    job = spec(tmp_path / "model.pt")
    run = start(job, env=SLOWLY | {"SAVE_SECONDS": "0.5"})

    def saved():
        return sorted(path.parent for path in run.output.glob("checkpoints/*/manifest.json"))

    run.wait_for(lambda: len(saved()) > 1, "two checkpoints")
    run.kill_everything()
    *_, older, newest = saved()
    state = read_checkpoint(older)
    assert state["model"].keys() == expected.keys() - {"best"}
    (newest / "chunks.bin").write_bytes((newest / "chunks.bin").read_bytes()[:-4] + b"????")

    log = start(job, output=run.output).finish().log
    assert f"{newest.name}: chunks.bin fails its checksum" in log
    assert f"resuming from the checkpoint of step {state['position']['step']}\n" in log
    assert same_bits(torch.load(tmp_path / "model.pt"), expected)
    assert len(saved()) <= 3


LONE = """
    import os, torch, lockstep

    model = torch.nn.Linear(1, int(os.environ.get("WIDTH", 1)))
    run = lockstep.resume(model)
    while run.step < int(os.environ["STEPS"]):
        run.commit()
"""


@pytest.mark.soak
def test_a_finished_run_can_be_extended_but_not_by_another_model(start):
    first = start(inline(LONE), env={"STEPS": "3"}).finish()
    longer = start(inline(LONE), output=first.output, env={"STEPS": "5"}).finish()
    assert "checkpoint of step 3" in longer.log and longer.status["progress"]["step"] == 5
    other = start(inline(LONE), output=first.output, env={"STEPS": "9", "WIDTH": "2"}).finish(2)
    assert "the saved state does not fit this script" in other.status["message"]


@pytest.mark.soak
def test_a_sharded_script_is_saved_in_parts_and_goes_on_at_any_size(start, tmp_path):
    def run(ranks, output=None, epochs=3, **env):
        job = scripts.spec("sharded.py", workers=1) | {"workers": ranks, "processesPerWorker": 1}
        return start(job, output=output, env={"EPOCHS": str(epochs), **env})

    def saved():
        return sorted(path.parent for path in first.output.glob("checkpoints/*/manifest.json"))

    first = run(2, **SLOWLY, **chaos.arm(tmp_path / "log"))
    first.wait_for_step(3)
    first.process.send_signal(signal.SIGTERM)
    assert first.finish(130).status["stepsLost"] == 0
    run(2, first.output, PAUSE="0.03", SAVE_SECONDS="0.2", **chaos.arm(tmp_path / "log")).finish()
    assert chaos.redone(tmp_path / "log") == []
    assert same_bits(first.weights(), run(2).finish().weights())

    *_, older, newest = saved()
    assert int(older.name[5:14]) > 20  # from an interval
    assert "step-000000045" in newest.name and len(list(newest.glob("part-*"))) == 2
    (newest / "part-00001/chunks.bin").write_bytes(b"?")
    log = run(3, first.output).finish().log
    assert f"{newest.name}: part 1: chunks.bin fails its checksum" in log
    assert f"resuming from the checkpoint of step {int(older.name[5:14])}\n" in log


def test_checkpoints_that_have_lost_their_manifests_are_refused_and_kept(start):
    first = start(inline(LONE), env={"STEPS": "3"}).finish()
    (manifest,) = first.output.glob("checkpoints/*/manifest.json")
    manifest.unlink()
    second = start(inline(LONE), output=first.output, env={"STEPS": "5"}).finish(2)
    assert "restore the manifests" in second.status["message"]
    assert manifest.with_name("chunks.bin").exists()


def test_a_checkpoint_that_falls_due_at_a_break_remembers_it(start):
    text = """
    import time, torch, torch.distributed as dist, lockstep

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    run = lockstep.resume(model, checkpoint_every_seconds=0.01)
    for _ in run.batches(range(9)) if run.epoch == 0 else ():
        time.sleep(0.1)
        run.commit()
        if run.step == 3:
            break
    dist.barrier()
    """
    first = start(inline(text, workers=2)).finish()
    again = start(inline(text, workers=2), output=first.output).finish()
    assert "checkpoint of step 3" in again.log and again.status["progress"]["step"] == 3


def test_a_lazy_model_can_be_tracked(start):
    lazy = LONE.replace("Linear(1, ", "LazyLinear(").replace(
        "run.commit()", "model(torch.ones(2)); run.commit()"
    )
    assert start(inline(lazy), env={"STEPS": "2"}).finish().status["progress"]["step"] == 2
