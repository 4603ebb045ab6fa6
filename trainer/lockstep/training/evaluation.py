"""Scores the validation data. Each target counts once, at any number of ranks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from lockstep.collectives import world
from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.recipe import Recipe
from lockstep.training.batches.validation import ValidationBatches
from lockstep.training.fetching import Batch
from lockstep.training.objective import checked_metrics
from lockstep.training.state import TrainingState
from lockstep.training.sums import MetricSums, Sums, means
from lockstep.training.tokens import with_perplexity


class Shard(NamedTuple):
    """What one rank measured."""

    sums: Sums
    samples: int


class Scores(NamedTuple):
    """An evaluation's metrics, and how many samples they cover."""

    metrics: dict[str, float]
    samples: int


def validation_name(name: str) -> str:
    return f"validation{name[0].upper()}{name[1:]}"


@contextlib.contextmanager
def evaluating(state: TrainingState) -> Iterator[None]:
    """Leaves the state as it was, each module's mode included."""
    modes = [(module, module.training) for module in state.exported_model.modules()]
    state.exported_model.eval()
    try:
        with torch.no_grad(), state.autocast():
            yield
    finally:
        state.side_effects.roll_back()
        state.generators.align(state.train.seed, state.counters.step)
        for module, training in modes:
            module.training = training


def validation_batches(state: TrainingState, rank: int, ranks: int) -> ValidationBatches:
    return ValidationBatches(state, rank, ranks, _readers(state, ranks))


def _readers(state: TrainingState, ranks: int) -> int:
    """Rank 0 reads all the data in order, if `loss` is sure to collect results for `score`."""
    return 1 if state.collectors.are_certain and not state.strategy.every_rank_evaluates else ranks


def score_shard(
    state: TrainingState,
    rank: int,
    ranks: int,
    after_batch: Callable[[int, bool], bool | None],
    keep_alive: Callable[[], None] = lambda: None,
) -> Shard:
    """`keep_alive` is called where one rank works alone, and `after_batch` equally often on all.

    That is told the batch's number and whether this rank has run out, and says whether any other
    may still have more.
    """
    totals, model, samples = MetricSums(), state.exported_model, 0

    def add(batch: Batch) -> None:
        if batch.targets or (batch.data is not None and state.strategy.every_rank_evaluates):
            totals.add(_metrics_of(state, batch), batch.targets)

    with (
        evaluating(state),
        state.collectors.watching(is_read=rank == 0) as has_collected,
        state.collectors.warning_of_on_evaluate(ranks),
    ):
        batches, numbers = validation_batches(state, rank, ranks), itertools.count()
        for batch in batches:
            add(batch)
            samples += batch.size
            after_batch(next(numbers), False)
        others_have_more = bool(state.validation_shards) and ranks > 1
        while others_have_more:
            add(batches.filler())
            others_have_more = bool(after_batch(next(numbers), True))
        if (score := state.recipe.score) and (rank == 0 or state.strategy.every_rank_scores):
            if _readers(state, ranks) > 1 and (state.collectors.are_certain or has_collected()):
                _collect_from_other_shards(state, ranks, keep_alive)
            with state.strategy.on_one_rank("Recipe.score"), world.hidden("Recipe.score"):
                scores = state.strategy.with_weights(lambda: score(model))
            metrics = checked_metrics(scores, state.device, "Recipe.score")
            if taken := metrics.keys() & totals.sums.keys():
                raise BadInput(f"Recipe.score and the loss both give {min(taken)!r}: rename one")
            if rank == 0:
                totals.add(metrics, 1)
    return Shard(totals.to_host(), samples)


def _metrics_of(state: TrainingState, batch: Batch) -> dict[str, torch.Tensor]:
    with batch.named_in_errors():
        forward = partial(state.objective, state.exported_model, batch.data, training=False)
        return state.strategy.with_weights(forward)


def _collect_from_other_shards(
    state: TrainingState, ranks: int, keep_alive: Callable[[], None]
) -> None:
    if state.strategy.every_rank_evaluates:
        warn("what Recipe.loss collects for Recipe.score covers only rank 0's share of the data")
        return
    for rank in range(1, ranks):
        for batch in validation_batches(state, rank, ranks):
            if batch.targets:
                _metrics_of(state, batch)
            keep_alive()


def combine(recipe: Recipe, shards: list[Shard]) -> Scores:
    sums, samples = zip(*shards, strict=True)
    metrics = with_perplexity(recipe, means(sums))
    return Scores({validation_name(name): v for name, v in metrics.items()}, sum(samples))


def new_best(state: TrainingState, scores: Scores) -> dict[str, Any] | None:
    """What to remember of this evaluation, if it is strictly better than the best so far."""
    metrics, wanted, best = scores.metrics, state.train.evaluate.best, state.counters.best
    if "validationLoss" not in metrics:
        warn("Recipe.validation_data has no target to score: check its labels, and Recipe.count")
        return None
    metric = "validationAccuracy" if "validationAccuracy" in metrics else "validationLoss"
    if wanted:
        metric = wanted.metric if wanted.metric in metrics else validation_name(wanted.metric)
        if metric not in metrics:
            raise BadInput(
                f"spec.train.evaluate.best.metric: there is no {wanted.metric};"
                f" choose one of {', '.join(metrics)}"
            )
    mode = (wanted and wanted.mode) or ("max" if "accuracy" in metric.lower() else "min")
    value = metrics[metric]
    if best and best["metric"] == metric:
        improved = value > best["value"] if mode == "max" else value < best["value"]
    else:
        improved = math.isfinite(value)
    return {"metric": metric, "value": value, "step": state.counters.step} if improved else None
