"""What a run leaves in its folder and shows while it runs."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lockstep_api.status import Progress
from tests.harness.jobs import paced, train
from tests.harness.local import lockstep
from tests.harness.tools import ROOT


def test_a_recipe_with_every_argument(start):
    settings = train(
        recipe="tests.recipes.complete:build",
        optimizer=None,
        epochs=6,
        batchSize=10,
        sampleEveryEpochs=2,
        evaluate={"best": {"metric": "distance", "mode": "min"}},
        checkpoint={"everySteps": 5, "keep": 2},
    )
    run = start({"processesPerWorker": 2, "train": settings}).finish()

    names = (
        ".writers best.pt checkpoints history.jsonl logs model.pt result.json run.json tensorboard"
    )
    assert sorted(path.name for path in run.output.iterdir()) == names.split()
    assert sorted(int(path.name[5:14]) for path in run.output.glob("checkpoints/*")) == [20, 24]
    # The evaluated model's bias is the step, so it is best at first and exported at last.
    assert (run.weights()["bias"].item(), run.weights("best.pt")["bias"].item()) == (24, 4)
    result = json.loads((run.output / "result.json").read_text())
    assert (result["best"]["metric"], result["best"]["step"]) == ("validationDistance", 4)
    assert (
        result["metrics"].keys()
        == run.status["progress"]["metrics"].keys()
        == {"distance", "validationDistance"}
    )
    assert json.loads((run.output / "run.json").read_text())["spec"]["train"]["precision"] == "fp32"

    steps = [entry for entry in run.history() if "loss" in entry]
    assert {1, 10, 20, 24} <= {entry["step"] for entry in steps}
    assert steps[-1]["loss"] < steps[0]["loss"] and steps[-1]["learningRate"] == 0.05
    keys = {field.alias for field in Progress.model_fields.values()} | {"validationSamples"}
    assert all(entry.keys() <= keys for entry in run.history())

    board = EventAccumulator(str(run.output / "tensorboard")).Reload()
    assert [image.step for image in board.Images("samples")] == [8, 16, 24]
    assert [point.step for point in board.Scalars("validationDistance")] == [4, 8, 12, 16, 20, 24]
    assert board.Scalars("loss")[-1].value == pytest.approx(steps[-1]["loss"])


def test_metrics_while_training(start):
    spec = paced(params={"seconds": 0.01}, processesPerWorker=2)
    spec["train"]["checkpoint"] = {"everySeconds": 1}
    run = start(spec)
    run.wait_for(lambda: run.metrics().value("lockstep_checkpoint_age_seconds"), "a checkpoint")
    run.wait_for_step(110)
    metrics = run.metrics()

    assert all(
        {"namespace": "default", "training_job": "job"}.items() <= s.labels.items()
        for s in metrics.samples
    )
    positive = (
        "train_loss train_accuracy_ratio validation_loss validation_accuracy_ratio gradient_norm"
    )
    for name in [*positive.split(), "samples_per_second", "goodput_ratio", "rank_step_seconds"]:
        assert metrics.value(f"lockstep_{name}") > 0
    step = metrics.value("lockstep_step")
    assert metrics.value("lockstep_samples_total") == step // 23 * 1437 + step % 23 * 64
    assert metrics.value("lockstep_learning_rate") == 0.1
    assert metrics.value("lockstep_skipped_steps_total") == 0
    phases = ("data", "forward", "backward", "reduction", "update")
    assert all(metrics.value("lockstep_phase_seconds", phase=phase) > 0 for phase in phases)


def test_evaluate_scores_one_run_as_training_did_and_several_together(start):
    runs = [start({"train": train(seed=seed, steps=50)}) for seed in (1, 2)]
    folders = [run.finish().output for run in runs]

    def scores(*arguments):
        done = lockstep("evaluate", "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    alone = [run.history()[-1]["validationLoss"] for run in runs]
    assert scores(folders[0])["validationLoss"] == pytest.approx(alone[0])
    together = scores(*folders, "--average=probabilities")
    assert together["validationSamples"] == 360 and together["validationLoss"] < sum(alone) / 2
    missing = lockstep("evaluate", folders[0].parent)
    assert missing.returncode == 2 and "has no run.json" in missing.stderr


def test_the_example_of_an_own_recipe_learns(tmp_path):
    done = lockstep("run", ROOT / "manifests/examples/own-recipe.yaml", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["status"]["progress"]["metrics"]["validationDistance"] < 0.05


REGRESSION = """
import lockstep, torch
def build():
    data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 2))
    loss = lambda model, batch: (model(batch[0]) - batch[1]).square().mean()
    model = torch.nn.Linear(4, 2)
    return lockstep.Recipe(model=model, train_data=data, validation_data=data, loss=loss)
"""


def test_skipped_steps_are_told_and_regressions_make_no_ensemble(start, tmp_path):
    settings = train(recipe="line:build", params={}, steps=2, skipGradNorm=1e-9)
    run = start({"files": {"line.py": REGRESSION}, "train": settings}).finish()
    assert run.status["message"].endswith("2 of 2 steps were skipped")
    (tmp_path / "line.py").write_text(REGRESSION)
    done = lockstep("evaluate", run.output, run.output, "--files", tmp_path)
    assert done.returncode == 2 and "evaluate them one by one" in done.stderr
