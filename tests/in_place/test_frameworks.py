"""Hugging Face and Lightning scripts with no changed line, and the examples."""

import json

import pytest
import torch

from benchmarks.launch import torchrun
from tests.harness import chaos, environments, scripts, web
from tests.harness.environments import in_matrix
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


@pytest.mark.soak
def test_an_unchanged_lightning_script_shows_its_metrics_and_that_it_formed_no_group(start):
    run = start(scripts.spec("lit.py", "--unchanged", workers=2), env={"EPOCHS": "1"}).finish()
    progress = run.status["progress"]
    assert (progress["step"], progress["totalSteps"]) == (30, 30)
    assert progress["learningRate"] == pytest.approx(0.01 * 0.99**29, rel=0.02)
    assert 0 < progress["loss"] < 1 and 0 < progress["validationLoss"] < 1
    assert "the Trainer has 1 of the job's ranks" in run.status["protection"]["message"]
    assert "with Lightning set strategy='ddp'" in run.log
    assert "2 ranks never formed one process group" in run.status["message"]


@pytest.mark.parametrize(
    "name",
    [
        "own-script",
        pytest.param("accelerate", marks=pytest.mark.soak),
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


def faults_at(*places):
    return [chaos.fault(step, when, "kill", turn % 2) for turn, (step, when) in enumerate(places)]


FAULTS = {
    "trainer_habits.py": faults_at(
        (7, "forward"), (10, "epoch"), (11, "forward"), (14, "update"), (25, "epoch"), (30, "end")
    ),
    "lightning_habits.py": faults_at(
        (3, "forward"),
        (13, "update"),
        (15, "epoch"),
        (33, "forward"),
        (43, "forward"),
        (48, "forward"),
    ),
}
OLD_NAME = {"LIGHTNING": "pytorch_lightning"}


@pytest.mark.parametrize(
    ("command", "environment", "env"),
    [
        ("trainer_habits.py --unchanged", None, {}),
        in_matrix("trainer_habits.py --unchanged", "oldest", {}),
        ("lightning_habits.py --unchanged", None, {}),
        in_matrix("trainer_habits.py", None, {}),
        in_matrix("trainer_habits.py", "oldest", {}),
        in_matrix("trainer_habits.py --unchanged", "llamafactory", {}),
        in_matrix("trainer_habits.py --unchanged", "torch-2.6", {}),
        in_matrix("lightning_habits.py", None, OLD_NAME),
        in_matrix("lightning_habits.py --unchanged", "oldest", OLD_NAME),
        in_matrix("lightning_habits.py --unchanged", "torch-2.6", {}),
    ],
)
def test_subclasses_callbacks_and_several_trainings_end_as_under_plain_torchrun(
    start, tmp_path, command, environment, env
):
    name, *arguments = command.split()
    env = env | environments.activated(environment)
    spec = scripts.spec(name, *arguments, workers=2)
    run = start(spec, env=env | chaos.arm(tmp_path / "faults", FAULTS[name])).finish()
    assert chaos.fired(tmp_path / "faults") == len(FAULTS[name])
    assert (run.status["stepsLost"], run.status["protection"]["protected"]) == (0, True), run.log
    assert run.status["progress"]["step"] == (30 if name == "trainer_habits.py" else 50)
    script = scripts.SCRIPTS / name, "--unchanged"
    with torchrun(tmp_path / "plain", 2, *script, env=env, python="python") as process:
        assert process.wait(200) == 0
    torch.testing.assert_close(
        run.weights(), torch.load(tmp_path / "plain/model.pt"), rtol=0, atol=0
    )
    assert not any(path.is_symlink() for path in run.output.glob("outputs/*"))
