"""A script's replicas are compared before its weights can be saved, by itself or by Lockstep."""

import signal

import pytest
import torch

from benchmarks.launch import torchrun
from tests.harness import scripts
from tests.harness.local import same_bits


def spec(loop, ranks):
    return scripts.spec("flipping.py", loop, workers=ranks, ranks=ranks)


@pytest.mark.parametrize(
    ("loop", "ranks", "lost"),
    [("range", 3, 15), ("epochs", 2, 23), pytest.param("break", 2, 14, marks=pytest.mark.soak)],
)
def test_a_flipped_bit_leaves_no_trace(start, tmp_path, loop, ranks, lost):
    (flip := tmp_path / "flip").touch()
    run = start(spec(loop, ranks), env={"FLIP": str(flip)}).finish()
    status, failure = run.status, run.status["lastFailure"]
    assert (failure["reason"], status["failures"]) == ("ReplicaMismatch", 1)
    assert ("Rank 2 alone disagrees" in failure["message"]) == (ranks == 3)
    assert status["stepsLost"] == lost and "Traceback" not in run.log
    with torchrun(tmp_path / "plain", ranks, scripts.SCRIPTS / "flipping.py", loop) as process:
        assert process.wait(120) == 0
    assert same_bits(run.weights(), torch.load(tmp_path / "plain/model.pt"))


def test_a_stop_saves_no_state_that_differs_between_the_ranks(start, tmp_path):
    (flip := tmp_path / "flip").touch()
    env = {"FLIP": str(flip), "STEPS": "100000", "STEP_SECONDS": "0.1"}
    run = start(spec("range", 2), env=env)
    run.wait_for_step(16)
    run.process.send_signal(signal.SIGTERM)
    run.process.wait(120)
    saved = [one.parent.name[:14] for one in run.output.glob("checkpoints/*/manifest.json")]
    assert saved == ["step-000000001"], run.log
