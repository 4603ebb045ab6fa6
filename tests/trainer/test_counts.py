"""All means are weighted by targets, so padding and dropped samples weigh nothing."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

from lockstep import BadInput, Recipe
from lockstep.errors import Interrupted
from lockstep.training import evaluation
from tests.harness import plain
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, snapshot, state_of, take_steps
from tests.recipes import changing, parts

STEPS, BATCH = 6, 6
STANDARD_METRICS = "Loss", "Accuracy", "Top5Accuracy"


def own_loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def labels_in(batch):
    return (batch[1] != -100).sum()


def padded(**fields):
    recipe = Recipe(
        model=parts.Tagger(), train_data=parts.data(24), validation_data=parts.data(7), **fields
    )
    parts.padding_mask(recipe)
    return recipe


def padded_with_a_count():
    return padded(loss=own_loss, count=labels_in)


def unreadable():
    def collate(samples):
        return default_collate([sample for sample in samples if sample])

    samples = [None if i % 3 == 0 else (x, x.argmax()) for i, x in enumerate(torch.randn(24, 4))]
    return Recipe(
        model=nn.Linear(4, 4), train_data=samples, validation_data=samples[:7], collate=collate
    )


def filtered(**fields):
    def collate(samples):
        inputs, labels = default_collate(samples)
        return inputs[labels != 0], labels[labels != 0]

    inputs = torch.randn(24, 4)
    data = TensorDataset(inputs, inputs.argmax(1))
    return Recipe(
        model=nn.Linear(4, 4), train_data=data, validation_data=data, collate=collate, **fields
    )


WEIGHTS = torch.tensor([0.5, 1, 2, 4])


def divided_otherwise(count=None, **options):
    def loss(model, batch):
        return {"loss": 2 * cross_entropy(model(batch[0]), batch[1], **options) + 1}

    return changing.recipe(loss=loss, count=count)


RECIPES = padded, padded_with_a_count, unreadable, filtered


def train_and_score(group, micro_batch):
    results = []
    for build in RECIPES:
        state = state_of(build, batchSize=BATCH, microBatchSize=micro_batch)
        take_steps(state, STEPS, group)
        shard = evaluation.score_shard(state, group.rank, group.size, lambda *_: None)
        scores = evaluation.combine(state.recipe, group.gather(shard))
        weights, loss = state.model.state_dict(), state.counters.metrics["loss"]
        results.append((weights, loss, scores.metrics, scores.samples))
    return results


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, None), (1, 1), (2, 2), (4, None)])
def test_any_split_gives_the_weights_and_metrics_of_a_plain_loop(ranks, micro_batch):
    results = on_ranks(ranks, train_and_score, micro_batch)[0]
    for build, (weights, loss, scores, samples) in zip(RECIPES, results, strict=True):
        recipe, losses = plain.plain_loop(build, STEPS, BATCH)
        plain.assert_close(weights, plain.exported(recipe))
        assert loss == pytest.approx(losses[-1], abs=1e-5)
        assert scores["validationLoss"] == pytest.approx(plain.validation_loss(recipe), abs=1e-5)
        data = recipe.validation_data
        inputs, labels = plain.whole_batch(recipe, data, range(len(data)))
        assert samples == len(labels)
        if recipe.loss is None:
            hits = (recipe.model(inputs).argmax(1) == labels)[labels != -100]
            assert scores["validationAccuracy"] == pytest.approx(hits.float().mean())


@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (lambda: padded(loss=own_loss), "labels of -100, and the recipe has a loss but no count"),
        (lambda: filtered(loss=own_loss), "collate returns fewer rows"),
        (lambda: divided_otherwise(weight=WEIGHTS), "a mean with class weights or ignored labels"),
        (lambda: divided_otherwise(ignore_index=0), "a mean with class weights or ignored labels"),
        (lambda: divided_otherwise(ignore_index=0, label_smoothing=0.1), "or ignored labels"),
        (lambda: divided_otherwise(labels_in, ignore_index=0), None),
        (divided_otherwise, None),
        (padded_with_a_count, None),
        (padded, None),
    ],
)
def test_a_loss_that_may_need_a_count_gets_one_warning(notices, build, warning):
    take_steps(state_of(build, batchSize=BATCH), 4)
    assert [warning in notice for notice in notices] == [True] * bool(warning)


def test_class_weights_with_the_count_that_the_warning_suggests_give_a_plain_loops_weights():
    def build():
        return divided_otherwise(lambda batch: WEIGHTS[batch[1]].sum(), weight=WEIGHTS)

    take_steps(state := state_of(build, batchSize=BATCH, microBatchSize=2), STEPS)
    expected, _ = plain.plain_loop(build, STEPS, BATCH)
    plain.assert_close(state.model.state_dict(), plain.exported(expected))


def test_a_batch_with_no_label_changes_nothing_and_is_no_divergence():
    state = state_of(padded, batchSize=BATCH)
    take_steps(state, 1)
    state.recipe.train_data.tensors[1].fill_(-100)
    before = snapshot(state)
    take_steps(state, 3)
    assert same_bits(snapshot(state), before)
    assert (state.counters.skipped_steps, state.counters.skipped_in_a_row) == (3, 0)


@pytest.mark.parametrize("count", [-1, float("nan"), torch.ones(2), "3", None])
def test_a_count_must_be_a_number(count):
    with pytest.raises(BadInput, match=r"Recipe\.count must return one number"):
        take_steps(state_of(lambda: padded(count=lambda _: count)), 1)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 0 if self.training else len(x)
        return super().forward(x)


def collected_for_score():
    in_a_cell, in_a_tensor, in_a_dict = 0, torch.zeros(()), {"samples": 0}

    def loss(model, batch):
        nonlocal in_a_cell
        in_a_cell += len(batch[1])
        in_a_tensor.add_(len(batch[1]))
        in_a_dict["samples"] += len(batch[1])
        return own_loss(model, batch)

    def score(_):
        nonlocal in_a_cell
        found = {"cell": in_a_cell, "tensor": in_a_tensor.item(), "dict": in_a_dict["samples"]}
        in_a_cell, in_a_dict["samples"] = 0, 0
        in_a_tensor.zero_()
        return found

    return changing.recipe(validation_data=filtered().train_data, loss=loss, score=score)


def collected_in_the_model():
    data = filtered().train_data
    return changing.recipe(Counting(), validation_data=data, score=lambda m: {"buffer": m.seen + 0})


def collect_twice(group):
    def interrupt(*_):
        raise Interrupted

    found = []
    for build in (collected_for_score, collected_in_the_model):
        state = state_of(build, batchSize=BATCH)
        with pytest.raises(Interrupted):
            evaluation.score_shard(state, group.rank, group.size, interrupt)
        for _ in range(2):
            shard = evaluation.score_shard(state, group.rank, group.size, lambda *_: None)
            scores = evaluation.combine(state.recipe, group.gather(shard))
            names = scores.metrics.keys() - {f"validation{name}" for name in STANDARD_METRICS}
            found += [scores.samples, *(scores.metrics[name] for name in names)]
    return found


def test_what_the_loss_counts_for_score_covers_all_validation_data_once():
    assert on_ranks(3, collect_twice)[0] == [24] * 12
