"""The `language_model` recipe on distilgpt2."""

import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from lockstep import BadInput
from lockstep.storage.folder import Folder
from lockstep.training import hooks
from lockstep.training.loading import load_recipe
from tests.harness import language
from tests.harness.jobs import load_job, train
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, state_of, take_steps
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


def sharded_and_whole(group, params):
    os.environ["LOCKSTEP_RUN_DIR"] = str(folder := Path(params["model"]).parent / "run")
    results = []
    for strategy in ("ddp", "fsdp"):
        fields = {"batchSize": 3, "strategy": {"name": strategy}}
        state = state_of(lambda: load_recipe("language_model", params), group=group, **fields)
        results.append([one.agreed.metrics["loss"] for one in take_steps(state, 3, group)])
    if weights := state.strategy.exported_weights():
        weights.seek(0)
        Folder(str(folder)).upload("model.pt", weights)
    hooks.on_end(state, group.rank)
    return results


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_fsdp_trains_and_exports_a_model_that_is_stored_in_bfloat16(tmp_path, lora_rank):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(language.download())
    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    params = {"model": str(base), "data": texts_in(tmp_path, 30)[1], "max_length": 24}
    (whole, sharded), _ = on_ranks(2, sharded_and_whole, params | {"lora_rank": lora_rank})
    assert sharded == pytest.approx(whole, abs=1e-5) and len(set(sharded)) == 3

    trained = torch.load(tmp_path / "run/model.pt", weights_only=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/pretrained")
    name = "model.layers.1.mlp.up_proj." + ("lora_B.default.weight" if lora_rank else "weight")
    ours = trained["base_model.model." * bool(lora_rank) + name]
    assert ours.dtype == torch.float32 and ours.any()
    assert exported.state_dict()[name].equal(ours.to(exported.state_dict()[name].dtype))
    assert lora_rank or exported.dtype == torch.float32
