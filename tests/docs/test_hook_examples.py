"""The manual's hooks, all in one recipe, with and without kills."""

import json
import textwrap

import pytest
import torch

from tests.docs.pages import blocks
from tests.harness.jobs import train
from tests.harness.local import same_bits

MODULE = """
import math, os, pathlib, signal, fsspec, torch, lockstep

def build(trackers):
    points = torch.randn(768, 2)
    labels = (points[:, 0] + torch.randn(768) > 0).long()
    train = torch.utils.data.TensorDataset(points[:512], labels[:512])
    validation = torch.utils.data.TensorDataset(points[512:], labels[512:])
    model, recipes = torch.nn.Linear(2, 2), []
    if trackers:
        import mlflow, wandb
{snippets}
    early, together, scored, *tracking = recipes
    used = [early, together, *tracking * trackers]
    evaluating, ending = [one.on_evaluate for one in used], [one.on_end for one in used[2:]]

    def on_step(context):
        mark = pathlib.Path(f"{{context.run_dir}}-{{context.step}}")
        if trackers and (context.step, context.rank) in [(10, 0), (18, 1)] and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    together.on_step, together.score = on_step, scored.score
    together.on_evaluate = lambda context: [hook(context) for hook in evaluating]
    together.on_end = lambda context: [hook(context) for hook in ending]
    return together
"""


def test_they_survive_kills_and_each_tracker_has_one_run(start, tmp_path, monkeypatch):
    variables = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    snippets = "".join(f"{code}recipes.append(recipe)\n" for code in blocks("hooks.md", "python"))
    files = {"own.py": MODULE.format(snippets=textwrap.indent(snippets, "    "))}

    def run(trackers):
        fields = {"steps": 400, "optimizer": None, "evaluate": {"everySteps": 4}}
        settings = train(recipe="own:build", params={"trackers": trackers}, **fields)
        return start({"processesPerWorker": 2, "files": files, "train": settings}).finish()

    disturbed, uninterrupted = run(True), run(False)
    assert (disturbed.status["failures"], disturbed.status["stepsLost"]) == (2, 0)
    assert same_bits(disturbed.weights(), uninterrupted.weights())
    assert "warning:" not in disturbed.log
    result = json.loads((disturbed.output / "result.json").read_text())
    assert result["stopped"] and 18 < result["step"] < 100 and result["learningRate"] < 0.1

    torch.manual_seed(0)
    points, weights = torch.randn(768, 2), disturbed.weights()
    positive = (points[:, 0] + torch.randn(768) > 0)[512:]
    scores = points[512:] @ (weights["weight"][1] - weights["weight"][0])
    by_pairs = (scores[positive][:, None] > scores[~positive]).float().mean().item()
    assert result["metrics"]["validationAuc"] == pytest.approx(by_pairs, abs=1e-4)

    import mlflow

    (tracked,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    history = client.get_metric_history(tracked.info.run_id, "validationLoss")
    assert sorted(entry.step for entry in history) == list(range(4, result["step"] + 1, 4))
    assert tracked.info.status == "FINISHED"
    ids = [path.name.rpartition("-")[2] for path in tmp_path.glob("wandb/offline-run-*")]
    assert len(ids) > 1 and len(set(ids)) == 1
