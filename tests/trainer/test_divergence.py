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


def saved_steps(run):
    return sorted(int(path.name[5:14]) for path in run.output.glob("checkpoints/*"))


@pytest.mark.quick
def test_a_run_that_diverges_says_so_fails_and_keeps_its_last_sound_checkpoint(start, tmp_path):
    code = f"""
        import time

        def build():
            def loss(model, batch):
                time.sleep(0 if os.path.exists({str(tmp_path / "hurry")!r}) else 0.4)
                return model(batch[0]).square().mean()

            def on_step(context):
                if context.step == 4:
                    context.model[1].bias.data.fill_(torch.inf)

            return recipe(loss=loss, on_step=on_step)
    """
    run = start(with_recipe(code, steps=1000, checkpoint={"everySteps": 1, "keep": 1}))
    words = "training has diverged: every step since 5 was skipped"
    run.wait_for(lambda: run.report().get("reason") == "Diverged", "the reason")
    assert run.report()["message"].startswith(words)
    (tmp_path / "hurry").touch()
    status = run.finish(1).status
    assert (status["state"], status["reason"], status["failures"]) == ("Failed", "Diverged", 0)
    assert status["message"].startswith(words) and status["progress"]["step"] == 24
    result = json.loads((run.output / "result.json").read_text())
    assert (result["state"], result["diverged"], result["skippedSteps"]) == ("Failed", True, 20)
    assert saved_steps(run) == [3] and not (run.output / "model.pt").exists()
    assert run.weights("diverged.pt")["1.bias"].isinf().all()


def test_a_broken_buffer_pushes_no_sound_checkpoint_out(start):
    code = """
        def build():
            layers = torch.nn.Flatten(), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 10)

            def on_step(context):
                if context.step == 3:
                    context.model[1].running_var.fill_(torch.inf)

            return recipe(model=torch.nn.Sequential(*layers), on_step=on_step)
    """
    run = start(with_recipe(code, 1, steps=8, checkpoint={"everySteps": 1, "keep": 2})).finish(1)
    assert (run.status["reason"], saved_steps(run)) == ("Diverged", [1, 2])


def test_ranks_that_train_apart_fail_together_when_one_of_them_diverges(start):
    code = """
        def build():
            factor = torch.nan if os.environ["RANK"] == "1" else 1
            return recipe(loss=lambda model, batch: model(batch[0]).mean() * factor)
    """
    strategy = {"name": "bmuf", "syncEverySteps": 15}
    status = start(with_recipe(code, steps=1000, strategy=strategy)).finish(1).status
    assert (status["reason"], status["failures"]) == ("Diverged", 0)
    assert 20 <= status["progress"]["step"] <= 30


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
    run = start(with_recipe(code, steps=10, evaluate=evaluate)).finish(1)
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
