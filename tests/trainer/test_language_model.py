"""A real language model on padded text trains as in one plain process, however it is split."""

import json
import shutil

import pytest

from tests.harness import language, plain
from tests.harness.jobs import SGD, train
from tests.harness.local import lockstep
from tests.harness.tools import ROOT

STEPS, BATCH, RATE = 4, 5, 0.002

pytestmark = pytest.mark.xdist_group("distilgpt2")


@pytest.fixture(scope="module")
def reference():
    from tests.recipes import padded_text

    folder = language.download()
    recipe, losses = plain.plain_loop(lambda: padded_text.build(folder), STEPS, BATCH, RATE)
    before, after = plain.exported(padded_text.build(folder)), plain.exported(recipe)
    assert max((after[name] - before[name]).abs().max() for name in after) > 0.01
    return folder, after, losses, plain.validation_loss(recipe)


@pytest.mark.soak
@pytest.mark.parametrize(("workers", "micro_batch"), [(1, None), (2, None), (3, None), (2, 1)])
def test_distilgpt2_agrees_with_a_plain_loop(start, reference, workers, micro_batch):
    folder, weights, losses, validation_loss = reference
    settings = train(
        recipe="tests.recipes.padded_text:build",
        params={"folder": folder},
        steps=STEPS,
        batchSize=BATCH,
        microBatchSize=micro_batch,
        optimizer=SGD | {"lr": RATE},
        logEverySteps=1,
        evaluate={"everySteps": STEPS},
    )
    run = start({"workers": workers, "train": settings}).finish()
    plain.assert_close(run.weights(), weights)
    *steps, scores = run.history()
    assert [step["loss"] for step in steps] == pytest.approx(losses, rel=1e-5)
    assert scores["validationLoss"] == pytest.approx(validation_loss, rel=1e-5)
    assert "warning" not in run.log
    if micro_batch:
        evaluated = json.loads(lockstep("evaluate", run.output, "--json", cwd=ROOT).stdout)
        assert evaluated["validationLoss"] == pytest.approx(validation_loss, rel=1e-5)
    shutil.rmtree(run.output)  # 1.3 GB
