"""`on_evaluate`, `on_end` and `context.stop()`."""

import json

from lockstep.training import evaluation
from tests.harness.jobs import train
from tests.harness.local import same_bits
from tests.harness.ranks import state_of
from tests.recipes import streams
from tests.recipes.hooked import calls


def spec(folder, stop_at, stopper=None, **fields):
    params = {"folder": str(folder), "stop_at": stop_at, "stopper": stopper}
    settings = train(recipe="tests.recipes.hooked:build", params=params, **fields)
    return {"workers": 2, "train": settings}


def test_one_rank_stops_the_job_after_that_step_with_all_its_results(start, tmp_path):
    job = spec(tmp_path, 7, stopper=1, evaluate={"everySteps": 5})
    (tmp_path / "kill-end-1").touch()
    run = start(job).finish()
    assert (run.status["state"], run.status["progress"]["step"]) == ("Succeeded", 7)
    assert "stopped by the recipe" in run.status["message"]
    assert json.loads((run.output / "result.json").read_text())["stopped"]
    evaluations = sorted(call[1:4] for call in calls(tmp_path) if call[0] == "evaluate")
    assert evaluations == [[step, rank, False] for step in (5, 7) for rank in (0, 1)]
    ends = [call for call in calls(tmp_path) if call[0] == "end"]
    assert [call[2] for call in ends].count(1) == 2  # again after the kill
    assert all(call[3] and {"loss", "validationLoss"} < set(call[4]) for call in ends)

    weights = run.weights()
    again = start(job, output=run.output).finish()
    assert "the recipe stopped the run at step 7" in again.log
    assert same_bits(again.weights(), weights)
    assert same_bits(start(spec(tmp_path, None, steps=7)).finish().weights(), weights)


def test_bmuf_stops_at_the_end_of_the_block(start, tmp_path):
    run = start(spec(tmp_path, 7, stopper=1, strategy={"name": "bmuf", "syncEverySteps": 5}))
    assert run.finish().status["progress"]["step"] == 10


def test_reading_one_ranks_share_in_on_evaluate_is_warned_of(notices):
    def build():
        seen = []
        recipe = streams.recipe(
            range(9), validation_data=range(9), on_evaluate=lambda _: seen.clear()
        )
        recipe.loss = lambda model, batch: seen.append(batch) or model.bias.sum()
        return recipe

    for ranks in (1, 2):
        evaluation.score_shard(state_of(build), 0, ranks, lambda *_: None)
        assert any("compute whole-set metrics in Recipe.score" in n for n in notices) == (ranks > 1)
