"""Hugging Face and Lightning scripts with no changed line, and the examples."""

import json

import pytest
import torch

from tests.harness import scripts, web
from tests.harness.jobs import load_job
from tests.harness.tools import ROOT


def test_an_unchanged_trainer_shows_its_metrics(start, promtool, tmp_path):
    spec = scripts.spec("hugging_face.py", "--tiny", "--unchanged", workers=1, processesPerWorker=1)
    run = start(spec, env={"STEPS": "200", "PAUSE": "0.2", "HURRY": str(tmp_path / "hurry")})
    run.wait_for(lambda: run.metrics().value("lockstep_validation_loss"), "an evaluation")
    for name in ("step", "train_loss", "learning_rate"):
        assert run.metrics().value(f"lockstep_{name}", training_job="job") > 0
    promtool("check", "metrics", input=web.get(run.port, "/metrics")[1])
    (tmp_path / "hurry").touch()
    progress = run.finish().status["progress"]
    *_, logged = (line for line in run.log.splitlines() if line.startswith("{'loss'"))
    theirs = json.loads(logged.replace("'", '"'))
    assert (progress["step"], progress["totalSteps"]) == (200, 200)
    assert progress["loss"] == pytest.approx(float(theirs["loss"]), rel=1e-3)
    assert progress["learningRate"] == pytest.approx(float(theirs["learning_rate"]), rel=1e-3)


def test_an_unchanged_lightning_script_shows_its_metrics_and_that_it_formed_no_group(start):
    run = start(scripts.spec("lit.py", "--unchanged", workers=2), env={"EPOCHS": "1"}).finish()
    progress = run.status["progress"]
    assert (progress["step"], progress["totalSteps"]) == (30, 30)
    assert progress["learningRate"] == pytest.approx(0.01 * 0.99**29, rel=0.02)
    assert 0 < progress["loss"] < 1 and 0 < progress["validationLoss"] < 1
    assert "with Lightning set strategy='ddp'" in run.log
    assert "2 ranks never formed one process group" in run.status["message"]


@pytest.mark.parametrize(
    "name",
    [
        "own-script",
        pytest.param("lightning", marks=pytest.mark.soak),
        pytest.param("hugging-face", marks=pytest.mark.soak),
    ],
)
def test_an_example_trains_and_loses_no_step_to_a_kill(start, name):
    run = start(load_job(str(ROOT / f"manifests/examples/{name}.yaml")).spec.to_wire())
    run.wait_for_step(5)
    (rank,) = (process for process in run.processes() if process.name() == "trainer-rank1")
    rank.kill()
    status = run.finish().status
    assert (status["failures"], status["stepsLost"]) == (1, 0) and "warning: " not in run.log
    assert status["lastRecovery"]["way"] == "handover"
    assert status["progress"]["step"] == status["progress"]["totalSteps"]
    assert status["progress"]["loss"] < 0.3
    if name == "hugging-face":
        (config,) = run.output.glob("written-*/model/config.json")
        assert json.loads(config.read_text())["n_embd"] == 32
    else:
        assert torch.load(run.output / "model.pt")["2.weight"].shape == (4, 64)
