"""Seeded faults leave no trace in any kind of training loop."""

import re

import pytest

from tests.harness import chaos, clients
from tests.harness.chaos import fault
from tests.harness.clients import Script, ordeal, sharded_loop

SOAK = pytest.mark.soak


@pytest.mark.parametrize(
    "client",
    [
        pytest.param(clients.IN_PLACE, id="in place"),
        pytest.param(clients.HAND_OVER, id="hand-over"),
        pytest.param(sharded_loop("fsdp", workers=2), id="fsdp"),
        pytest.param(sharded_loop("fsdp", chaos.KINDS, 2), id="fsdp, every kind", marks=SOAK),
        pytest.param(sharded_loop("head with an average"), id="sharded head", marks=SOAK),
        pytest.param(sharded_loop("bmuf"), id="bmuf", marks=SOAK),
        pytest.param(Script("plain.py --loader-workers"), id="script"),
        pytest.param(
            Script("plain.py --stream", 1, count=5), id="script with a stream", marks=SOAK
        ),
        pytest.param(Script("gan.py"), id="script with two optimizers", marks=SOAK),
        pytest.param(
            Script("sharded.py --batch-norm", 1, True, count=5), id="sharded script", marks=SOAK
        ),
        pytest.param(Script("sharded.py", is_sharded=True), id="sharded workers", marks=SOAK),
        pytest.param(Script("lit.py"), id="lightning", marks=SOAK),
    ],
)
def test_random_faults_change_no_bit(start, tmp_path, client):
    run = ordeal(start, tmp_path, client, *client.plan(seed=0))
    assert "recovered by hand-over" in run.log  # in place too, after a hang


@pytest.mark.parametrize(
    ("command", "delay"),
    [("hugging_face.py --tiny", 0.005), pytest.param("hugging_face.py", 0.1, marks=SOAK)],
    ids=["tiny", "distilgpt2"],
)
def test_the_trainer_repeats_neither_a_step_nor_an_evaluation(start, tmp_path, command, delay):
    faults = (
        fault(3, "update", "kill", 0),
        fault(5, "epoch", "kill", 2),
        fault(8, "soon", "kill", 1, delay=delay),  # within a step
        fault(13, "commit", "kill", 1),  # the last step, in the middle of an epoch
    )
    client = Script(command, faults=faults)
    run = ordeal(start, tmp_path, client, *client.plan(seed=0))
    assert run.weights()["logged"].tolist() == list(range(1, 14))
    assert run.weights()["evaluated"].tolist() == [5, 10, 13]
    assert run.status["progress"].keys() >= {"loss", "learningRate", "validationLoss"}
    assert run.status["progress"]["step"] == 13


@pytest.mark.parametrize(
    ("command", "faults"),
    [
        ("accelerated.py", (fault(14, "forward", "kill", 0), fault(30, "epoch", "kill", 1))),
        pytest.param(
            "hugging_face.py --tiny --stream",  # a pass has five steps
            (fault(5, "commit", "kill", 0), fault(8, "forward", "kill", 1)),
            marks=SOAK,
        ),
    ],
    ids=["accelerate", "trainer with a stream"],
)
def test_accelerates_loaders_go_on_where_they_were(start, tmp_path, command, faults):
    client = Script(command, faults=faults)
    run = ordeal(start, tmp_path, client, *client.plan(seed=0))
    ours, theirs = (
        [float(loss) for loss in re.findall(r"training loss (\d+\.\d+)", log)]
        for log in (run.log, (tmp_path / "plain/log").read_text())
    )
    assert ours == pytest.approx(theirs, rel=0.05) and len(ours) == 3 * ("--stream" in command)


def test_a_step_that_a_successor_does_again_counts_as_redone(tmp_path):
    commits = [(1, 1), (1, 2), (1, 3), (2, 2), (2, 3), (3, 3)]
    lines = [f"{pid} {step} {at} 0\n" for at, (pid, step) in enumerate(commits)]
    (tmp_path / "commits").write_text("".join(lines))
    (tmp_path / "struck").write_text("1 3 2.5 0\n2 3 4.5 0\n")
    assert chaos.redone(tmp_path) == [2]
