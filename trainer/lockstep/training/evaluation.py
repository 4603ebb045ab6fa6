"""Scores the validation data. Each sample counts once, at any number of ranks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.errors import BadInput
from lockstep.training import seeds
from lockstep.training.batches import Batch, Fetcher, Request, load
from lockstep.training.objective import checked_metrics
from lockstep.training.state import TrainingState
from lockstep.training.sums import MetricSums, Sums, means


class Scores(NamedTuple):
    """An evaluation's metrics, and how many samples they cover."""

    metrics: dict[str, float]
    samples: int


def validation_name(name: str) -> str:
    return f"validation{name[0].upper()}{name[1:]}"


@contextlib.contextmanager
def evaluating(state: TrainingState) -> Iterator[None]:
    """Leaves each module in the mode that it had, so a frozen batch norm stays frozen."""
    modes = [(module, module.training) for module in state.exported_model.modules()]
    state.exported_model.eval()
    try:
        with torch.no_grad(), state.autocast():
            yield
    finally:
        state.buffers.roll_back()
        for module, training in modes:
            module.training = training


def validation_batches(state: TrainingState, rank: int, ranks: int) -> Iterator[Batch]:
    train, data = state.train, state.recipe.validation_data
    if data is None:
        return
    count = len(data)  # type: ignore[arg-type]
    indices = np.arange(rank, count, ranks)
    size = train.micro_batch_size or math.ceil(train.batch_size / ranks)
    # As many on every rank, since they vote after some, and the model may call collectives.
    shards = [indices[i : i + size] for i in range(0, math.ceil(count / ranks), size)]
    stand_in = Request(0, np.arange(int(state.strategy.every_rank_evaluates)), counts=False)
    requests = [Request(0, shard) if len(shard) else stand_in for shard in shards]
    fetcher = Fetcher(data, state.recipe.collate, train.seed)
    for number, batch in enumerate(load(fetcher, requests, train.loader_workers, state.device)):
        seeds.seed_all(train.seed, seeds.EVALUATION, rank, number)
        yield batch


def score_shard(
    state: TrainingState, rank: int, ranks: int, after_batch: Callable[[int], None]
) -> Sums:
    totals, model = MetricSums(), state.exported_model
    with evaluating(state):
        for number, batch in enumerate(validation_batches(state, rank, ranks)):
            if batch.data is not None:
                totals.add(state.objective(model, batch.data, training=False), batch.size)
            after_batch(number)
        if state.recipe.score and rank == 0:
            with state.strategy.on_one_rank("Recipe.score"):
                metrics = checked_metrics(state.recipe.score(model), state.device, "Recipe.score")
            if taken := metrics.keys() & totals.sums.keys():
                raise BadInput(f"Recipe.score and the loss both give {min(taken)!r}: rename one")
            totals.add(metrics, 1)
    return totals.to_host()


def combine(shards: list[Sums]) -> Scores:
    samples = sum(shard["loss"][1] for shard in shards if shard)
    metrics = {validation_name(name): value for name, value in means(shards).items()}
    return Scores(metrics, int(samples))


def new_best(state: TrainingState, scores: Scores) -> dict[str, Any] | None:
    """What to remember of this evaluation, if it is strictly better than the best so far."""
    metrics, wanted, best = scores.metrics, state.train.evaluate.best, state.counters.best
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
