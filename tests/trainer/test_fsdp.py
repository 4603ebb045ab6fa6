"""FSDP computes what DDP does."""

import functools
import os
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.storage.folder import Folder
from lockstep.training import evaluation, hooks
from lockstep.training.loading import load_recipe
from lockstep.training.materialize import Materializer
from lockstep.training.strategies import blocks
from lockstep.training.strategies.sharding import shards_among
from tests.harness import language
from tests.harness.ranks import CPU, group_of, on_ranks, state_of, take_steps
from tests.recipes import transformer

# With Adam's usual eps, a gradient that is only rounding noise would move a weight by lr.
ADAMW = {"name": "adamw", "lr": 0.003, "eps": 1e-4, "weightDecay": 0.1}
CASES = {
    "adamw": ({}, {"optimizer": ADAMW, "clipGradNorm": 0.3}, {}),
    "sgd in micro-batches": ({}, {"microBatchSize": 2}, {"activationCheckpointing": True}),
    "lamb": ({"frozen": True}, {"optimizer": ADAMW | {"name": "lamb"}, "clipGradNorm": 0.3}, {}),
    "adam on meta": ({"meta": True}, {"optimizer": ADAMW | {"name": "adam"}}, {"wrap": ["Block"]}),
    "hybrid": ({}, {"optimizer": ADAMW | {"name": "lamb"}, "clipGradNorm": 0.3}, {"shardRanks": 2}),
    "fewer samples than ranks": ({}, {"batchSize": 2}, {}),
    "bf16": ({}, {"precision": "bf16"}, {}),
}


def trained(group, case, strategy):
    params, fields, options = CASES[case]
    options = {"name": strategy} | (options if strategy == "fsdp" else {})
    make = functools.partial(transformer.build, **params)
    state = state_of(make, group=group, **{"batchSize": 13, "strategy": options} | fields)
    norms = [result.gradient_norm for result in take_steps(state, 5, group)]
    shard = evaluation.score_shard(state, group.rank, group.size, lambda *_: None)
    scores = evaluation.combine(state.recipe, group.gather(shard)).metrics
    weights = state.strategy.exported_weights()
    if not isinstance(weights, dict):
        weights = torch.load(weights.open(), weights_only=True)
        assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()
    held = sum(packing.local(weight).numel() for weight in state.model.parameters())
    return {"weights": dict(weights), "norms": norms, "scores": scores}, held


def every_case(group):
    return {case: trained(group, case, "fsdp") for case in CASES}


@functools.cache
def with_ddp(case):
    return trained(group_of(), case, "ddp")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_fsdp_agrees_with_ddp(ranks):
    results = on_ranks(ranks, every_case)
    for case, (result, _) in results[0].items():
        expected, whole = with_ddp(case)
        tolerance = 2e-2 if case == "bf16" else 1e-5
        torch.testing.assert_close(
            result,
            expected,
            atol=tolerance,
            rtol=tolerance,
            msg=lambda text, case=case: f"{case}: {text}",
        )
        copies = 2 if (case, ranks) == ("hybrid", 4) else 1
        assert sum(one[case][1] for one in results) == copies * whole


def refusals(group):
    def with_model(change, **options):
        def make():
            recipe = transformer.build()
            change(recipe)
            return recipe

        with pytest.raises(BadInput) as caught:
            strategy = {"name": "fsdp"} | options
            take_steps(state_of(make, group=group, strategy=strategy), 1, group)
        return str(caught.value)

    def add(parameter):
        return lambda recipe: recipe.model.register_parameter("scale", parameter)

    def reach_in(recipe):
        recipe.loss = lambda model, _: (model.blocks[0].gate.weight @ torch.ones(22)).sum()

    def initialise_blocks(recipe):
        add(nn.Parameter(torch.ones(3, device="meta")))(recipe)
        recipe.model.reset_parameters = lambda: list(map(nn.init.ones_, recipe.model.parameters()))

    return [
        with_model(initialise_blocks),
        with_model(lambda _: None, wrap=["Layer"]),
        with_model(add(nn.Parameter(torch.ones(())))),
        with_model(add(nn.Parameter(torch.ones(3, device="meta")))),
        with_model(reach_in),
    ]


def test_what_cannot_be_sharded_is_named():
    ((parent, unknown, scalar, unset, reached),) = on_ranks(1, refusals)
    assert "initialises the weights of its blocks" in parent
    assert "has no Layer" in unknown and "Block" in unknown
    assert "cannot shard scale, which is a scalar" in scalar
    assert "scale is on the meta device" in unset and "reset_parameters" in unset
    assert "spec.train.strategy.wrap" in reached


def test_a_hugging_face_model_on_the_meta_device_gets_its_own_initial_weights():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    usual = transformers.LlamaForCausalLM(config)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    Materializer(model, 0, CPU).fill_all()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(dict(model.named_buffers()), dict(usual.named_buffers()))
    for ours, theirs in zip(model.parameters(), usual.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.1)
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.01)
    assert blocks.choose(model, None) == list(model.model.layers)


def test_blocks_are_the_items_of_lists_unless_tied_or_overwritten():
    first, tied, twin, overwritten, last = (nn.Linear(2, 2) for _ in range(5))
    twin.weight = tied.weight
    model = nn.Sequential(
        first, tied, twin, overwritten, nn.ReLU(inplace=True), nn.ModuleList([last])
    )
    assert blocks.choose(model, None) == [first, last]


@pytest.mark.parametrize(
    ("ranks", "wanted", "shards"), [(8, None, 8), (8, 4, 4), (6, 4, 6), (9, 2, 3), (2, 8, 2)]
)
def test_a_shard_group_divides_the_ranks_and_is_never_smaller_than_wanted(ranks, wanted, shards):
    assert shards_among(ranks, wanted) == shards


def sharded_and_whole(group, params):
    os.environ["LOCKSTEP_RUN_DIR"] = str(folder := Path(params["model"]).parent / "run")
    tempfile.tempdir, results = str(folder.parent), []  # for its tokens
    for strategy in ("ddp", "fsdp"):
        fields = {"batchSize": 3, "strategy": {"name": strategy}}
        state = state_of(lambda: load_recipe("language_model", params), group=group, **fields)
        results.append([one.agreed.metrics["loss"] for one in take_steps(state, 3, group)])
    if weights := state.strategy.exported_weights():
        Folder(str(folder)).upload("model.pt", weights.open(), weights.size)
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
    data = language.write_lines(tmp_path / "a.jsonl", [{"text": t} for t in language.documents(30)])
    params = {"model": str(base), "data": data, "max_length": 24}
    (whole, sharded), _ = on_ranks(2, sharded_and_whole, params | {"lora_rank": lora_rank})
    assert sharded == pytest.approx(whole, abs=1e-5) and len(set(sharded)) == 3

    trained = torch.load(tmp_path / "run/model.pt", weights_only=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/pretrained")
    name = "model.layers.1.mlp.up_proj." + ("lora_B.default.weight" if lora_rank else "weight")
    ours = trained["base_model.model." * bool(lora_rank) + name]
    assert ours.dtype == torch.float32 and ours.any()
    assert exported.state_dict()[name].equal(ours.to(exported.state_dict()[name].dtype))
    assert lora_rank or exported.dtype == torch.float32
