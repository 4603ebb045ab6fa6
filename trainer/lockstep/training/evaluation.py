"""Scores the validation data. Each target counts once, at any number of ranks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.collectives import world
from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.training import seeds
from lockstep.training.batches import load
from lockstep.training.fetching import Batch, Fetcher, Request
from lockstep.training.objective import checked_metrics
from lockstep.training.state import TrainingState
from lockstep.training.sums import MetricSums, Sums, means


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
        for module, training in modes:
            module.training = training


def validation_batches(state: TrainingState, rank: int, ranks: int) -> Iterator[Batch]:
    train, data = state.train, state.recipe.validation_data
    if data is None:
        return
    count, readers = len(data), _readers(state, ranks)  # type: ignore[arg-type]
    indices = np.arange(rank, count if rank < readers else 0, readers)
    size = train.micro_batch_size or math.ceil(train.batch_size / ranks)
    # As many on every rank, since they vote after some, and the model may call collectives.
    shards = [indices[i : i + size] for i in range(0, math.ceil(count / readers), size)]
    stand_in = 0 if state.strategy.every_rank_evaluates else None
    requests = [Request(0, 0, shard, stand_in) for shard in shards]
    fetcher = Fetcher(data, state.recipe, train.seed)
    for number, batch in enumerate(load(fetcher, requests, train.loader_workers, state.device)):
        seeds.seed_all(train.seed, seeds.EVALUATION, rank, number)
        yield batch


def _readers(state: TrainingState, ranks: int) -> int:
    """The rank that runs `score` must see all the data, if `loss` collects results for it."""
    if state.collectors and ranks > 1 and state.strategy.every_rank_evaluates:
        warn("what Recipe.loss collects for Recipe.score covers only rank 0's share of the data")
        return ranks
    return 1 if state.collectors else ranks


def score_shard(
    state: TrainingState, rank: int, ranks: int, after_batch: Callable[[int], None]
) -> Shard:
    totals, model, samples = MetricSums(), state.exported_model, 0
    with evaluating(state), _emptied_on_error(state.collectors):
        for number, batch in enumerate(validation_batches(state, rank, ranks)):
            if batch.targets or (batch.data is not None and state.strategy.every_rank_evaluates):
                with batch.named_in_errors():
                    totals.add(state.objective(model, batch.data, training=False), batch.targets)
            samples += batch.size
            after_batch(number)
        if state.recipe.score and rank == 0:
            with state.strategy.on_one_rank("Recipe.score"), world.hidden():
                metrics = checked_metrics(state.recipe.score(model), state.device, "Recipe.score")
            if taken := metrics.keys() & totals.sums.keys():
                raise BadInput(f"Recipe.score and the loss both give {min(taken)!r}: rename one")
            totals.add(metrics, 1)
    return Shard(totals.to_host(), samples)


@contextlib.contextmanager
def _emptied_on_error(collectors: list[Any]) -> Iterator[None]:
    """An evaluation that is broken off is done again from its start."""
    try:
        yield
    except BaseException:
        for collector in collectors:
            collector.clear() if isinstance(collector, list | dict) else collector.reset()
        raise


def combine(shards: list[Shard]) -> Scores:
    sums, samples = zip(*shards, strict=True)
    return Scores({validation_name(name): v for name, v in means(sums).items()}, sum(samples))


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
