"""A run whose model is broken or untrained says so."""

import json
import math

import pytest
import torch
from torch import nn

from lockstep.training import divergence
from tests.harness.jobs import with_recipe
from tests.harness.ranks import state_of
from tests.recipes import changing


def test_a_run_that_has_diverged_says_so_while_it_lasts_and_at_its_end(start, tmp_path):
    code = f"""
        import time

        def build():
            def loss(model, batch):
                time.sleep(0 if os.path.exists({str(tmp_path / "hurry")!r}) else 0.1)
                return model(batch[0]).square().mean()

            def on_step(context):
                if context.step == 4:
                    context.model[1].bias.data.fill_(torch.inf)

            return recipe(loss=loss, on_step=on_step)
    """
    run = start(with_recipe(code, steps=1000))
    words = "training has diverged: every step since 5 was skipped"
    run.wait_for(lambda: run.report().get("reason") == "Diverged", "the reason")
    assert run.report()["message"].startswith(words)
    (tmp_path / "hurry").touch()
    status = run.finish().status
    assert status["reason"] == "Diverged" and status["message"].startswith(words)
    result = json.loads((run.output / "result.json").read_text())
    assert (result["diverged"], result["skippedSteps"]) == (True, 996)


def test_weights_that_break_in_the_last_step_are_named_and_never_the_best(start):
    code = """
        def build():
            def on_step(context):
                if context.step == 10:
                    context.model[1].bias.data[3] = torch.nan

            def score(model):
                return {"broken": float(model[1].bias.isnan().any())}

            return recipe(on_step=on_step, score=score)
    """
    evaluate = {"everySteps": 5, "best": {"metric": "broken", "mode": "max"}}
    run = start(with_recipe(code, steps=10, evaluate=evaluate)).finish()
    assert run.status["reason"] == "Diverged" and "1.bias is not finite" in run.status["message"]
    result = json.loads((run.output / "result.json").read_text())
    assert (result["diverged"], result["best"]["step"]) == (True, 5)
    assert run.weights("best.pt")["1.bias"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "value", "is_broken"),
    [
        ("weight", math.nan, True),
        ("running_mean", math.nan, True),
        ("running_var", math.inf, True),
        ("mask", -math.inf, False),
        ("mask", math.inf, False),
    ],
)
def test_which_values_make_a_tensor_broken(name, value, is_broken):
    model = nn.BatchNorm1d(3)
    model.register_buffer("mask", torch.zeros(3))
    getattr(model, name).data[1] = value
    assert divergence.first_broken_tensor(model) == (name if is_broken else None)


@pytest.mark.parametrize(
    ("loss", "validation", "has_diverged"),
    [(math.nan, math.inf, True), (math.nan, 1, False), (1, math.nan, False), (1, 1, False)],
)
def test_one_bad_batch_is_no_divergence(loss, validation, has_diverged):
    state = state_of(changing.recipe)
    state.counters.metrics = {"loss": loss}
    state.counters.validation = {"validationLoss": validation}
    assert bool(divergence.at_the_end(state, None)) == has_diverged


def test_a_run_without_any_target_says_so(start):
    run = start(with_recipe("def build(): return recipe(count=lambda batch: 0)", 1, steps=3))
    assert "warning: no batch has had a target" in run.finish().log
