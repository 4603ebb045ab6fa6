"""Users' scripts at 3 ranks lose no step to faults, and end with an uninterrupted run's weights."""

import re

import pytest
import torch

from benchmarks.launch import torchrun
from tests.harness import chaos, scripts
from tests.harness.chaos import fault


def under_torchrun(folder, name, *arguments):
    """Outside Lockstep, with no agent."""
    with torchrun(folder, scripts.RANKS, scripts.SCRIPTS / name, *arguments) as process:
        assert process.wait(240) == 0
    return torch.load(folder / "model.pt")


@pytest.mark.parametrize(
    ("script", "workers"),
    [
        ("plain.py --loader-workers", 3),
        ("plain.py --stream", 1),
        ("gan.py", 3),
        pytest.param("sharded.py", 3, marks=pytest.mark.soak),
        ("sharded.py --batch-norm", 1),
        ("lit.py", 3),
    ],
)
def test_random_faults_change_no_bit(start, tmp_path, script, workers):
    faults = chaos.arm(tmp_path / "faults", scripts.plan(len(script), 9, 6))
    run = start(scripts.spec(*script.split(), workers=workers), env=faults).finish()
    scripts.check(run, under_torchrun(tmp_path / "plain", *script.split()), tmp_path / "faults")
    assert run.status["progress"]["step"] == 60
    assert 0 < run.status["failures"] <= 9  # two faults in one round are one incident
    assert run.status["lastRecovery"]["way"] == "handover"
    assert "resuming" not in run.log


@pytest.mark.parametrize(
    "options", [["--tiny"], pytest.param([], marks=pytest.mark.soak)], ids=["tiny", "distilgpt2"]
)
def test_the_trainer_repeats_neither_a_step_nor_an_evaluation(start, tmp_path, options):
    planned = [
        fault(3, "update", "kill", 0),
        fault(5, "epoch", "kill", 2),
        fault(8, "soon", "kill", 1) | {"delay": 0.005 if options else 0.1},  # within a step
        fault(13, "commit", "kill", 1),  # the last step, in the middle of an epoch
    ]
    script = "hugging_face.py", *options
    run = start(scripts.spec(*script), env=chaos.arm(tmp_path / "faults", planned))
    scripts.check(run.finish(), under_torchrun(tmp_path / "plain", *script), tmp_path / "faults")
    assert run.weights()["logged"].tolist() == list(range(1, 14))
    assert run.weights()["evaluated"].tolist() == [5, 10, 13]
    assert run.status["progress"].keys() >= {"loss", "learningRate", "validationLoss"}
    assert run.status["progress"]["step"] == 13


@pytest.mark.parametrize(
    ("script", "planned"),
    [
        ("accelerated.py", [fault(14, "forward", "kill", 0), fault(30, "epoch", "kill", 1)]),
        (
            "hugging_face.py --tiny --stream",  # a pass has five steps
            [fault(5, "commit", "kill", 0), fault(8, "forward", "kill", 1)],
        ),
    ],
)
def test_accelerates_loaders_go_on_where_they_were(start, tmp_path, script, planned):
    run = start(scripts.spec(*script.split()), env=chaos.arm(tmp_path / "faults", planned))
    expected = under_torchrun(tmp_path / "plain", *script.split())
    scripts.check(run.finish(), expected, tmp_path / "faults")
    ours, theirs = (
        [float(loss) for loss in re.findall(r"training loss (\d+\.\d+)", log)]
        for log in (run.log, (tmp_path / "plain/log").read_text())
    )
    assert ours == pytest.approx(theirs, rel=0.05) and len(ours) == 3 * ("--stream" in script)
