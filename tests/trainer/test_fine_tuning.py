"""The `language_model` recipe on distilgpt2."""

import math
import shutil
import signal

import numpy as np
import pytest
import torch

from lockstep import BadInput
from lockstep.training.loading import load_recipe
from tests.harness import language
from tests.harness.jobs import load_job, train
from tests.harness.local import same_bits
from tests.harness.tools import ROOT

pytestmark = pytest.mark.xdist_group("distilgpt2")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    shutil.rmtree(tmp_path)  # gigabytes


def texts_in(folder, count):
    texts = language.documents(count)
    return texts, language.write_lines(folder / "a.jsonl", [{"text": text} for text in texts])


def perplexity(model, tokenizer, texts):
    rows = [tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids for text in texts]
    with torch.no_grad():
        total = sum(model(row, labels=row).loss * (row.shape[1] - 1) for row in rows)
    return math.exp(total / sum(row.shape[1] - 1 for row in rows))


def test_lora_learns_exactly_through_kills_with_small_checkpoints(start, tmp_path):
    import transformers

    held_out, base = language.documents(6, seed=1), language.download()
    validation = language.write_lines(tmp_path / "b.jsonl", [{"text": text} for text in held_out])
    params = {"model": base, "data": texts_in(tmp_path, 60)[1], "validation_data": validation}
    settings = train(
        recipe="language_model",
        params=params | {"max_length": 48, "lora_rank": 8},
        steps=20,
        batchSize=2,
        optimizer={"name": "adamw", "lr": 0.002},
        checkpoint={"everySteps": 5},
        evaluate={"everySteps": 20},
    )
    run = start({"workers": 2, "train": settings})
    for failures, worker in enumerate((1, 0), 1):
        run.wait_for_step(run.step() + 2)
        run.wait_for(lambda w=worker: run.ranks(w), "its rank")[0].send_signal(signal.SIGKILL)
        run.wait_for(lambda n=failures: run.report()["ledger"]["recoveries"] == n, "the recovery")
    run.finish()
    assert (run.status["failures"], run.status["stepsLost"]) == (2, 0) and "warning" not in run.log
    assert same_bits(run.weights(), start({"workers": 2, "train": settings}).finish().weights())

    checkpoints = list((run.output / "checkpoints").iterdir())
    sizes = [sum(path.stat().st_size for path in one.iterdir()) for one in checkpoints]
    assert sizes and max(sizes) < 10e6
    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output / "pretrained")
    before, after = (
        perplexity(load(p), tokenizer, held_out) for p in (base, run.output / "pretrained")
    )
    metrics = run.status["progress"]["metrics"]
    assert metrics["validationPerplexity"] == pytest.approx(after, rel=1e-3) and after < before / 2
    assert metrics["tokensPerSecond"] > 0 and "validation perplexity" in run.log


def test_full_fine_tuning_has_the_losses_of_the_hugging_face_trainer(start, tmp_path):
    import transformers

    model, (texts, data) = language.without_dropout(tmp_path / "model"), texts_in(tmp_path, 16)
    settings = train(
        recipe="language_model",
        params={"model": model, "data": data, "packing": False, "validation_fraction": 0},
        epochs=1,
        batchSize=4,
        optimizer={"name": "adamw", "lr": 5e-5, "weightDecay": 0},
        clipGradNorm=1,
        logEverySteps=1,
    )
    run = start({"workers": 2, "train": settings})
    order = np.random.default_rng([0, 0]).permutation(16).reshape(4, 4)
    trainer = language.trainer_for(
        model, [[texts[i] for i in row] for row in order], tmp_path, 5e-5
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    assert [step["loss"] for step in run.finish().history()] == pytest.approx(losses, abs=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(run.output / "pretrained")
    assert same_bits(tuned.state_dict(), run.weights())


@pytest.mark.soak
def test_the_example_learns_the_form_of_an_answer(start):
    language.download()
    spec = load_job(str(ROOT / "manifests/examples/language-model.yaml")).spec.to_wire()
    run = start(spec | {"workers": 1}).finish()
    first, *_, last = (
        entry["validationLoss"] for entry in run.history() if "validationLoss" in entry
    )
    assert last < first / 2 and (run.output / "pretrained/adapter_config.json").exists()


def test_packing_changes_no_loss(tmp_path):
    params = {"model": language.download(), "data": texts_in(tmp_path, 12)[1], "max_length": 64}
    found = []
    for packing in (False, True):
        recipe = load_recipe("language_model", params | {"packing": packing})
        batch = recipe.collate(list(recipe.train_data))
        found.append((recipe.count(batch), recipe.loss(recipe.model, batch).item()))
        assert (len(recipe.train_data) < 6) == packing
    assert found[0] == pytest.approx(found[1], rel=1e-5)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_length": 2000}, "takes 1024 tokens at most"),
        ({"model": "/"}, "spec.train.params.model: cannot load /"),
        ({"data": "absent.txt"}, "spec.train.params.data: there is no .* file at absent.txt"),
        ({"base_dtype": "bfloat16"}, "set lora_rank too"),
    ],
)
def test_what_cannot_work_is_refused(params, message):
    with pytest.raises(BadInput, match=message):
        load_recipe("language_model", {"model": language.download(), "data": __file__} | params)
