"""Scores finished runs on their validation data, alone or together."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.errors import BadInput
from lockstep.nn.margin_head import heads_in
from lockstep.storage import record
from lockstep.storage.folder import Folder
from lockstep.training import evaluation
from lockstep.training.build import build_state
from lockstep.training.objective import accuracies, classification, split_batch
from lockstep.training.state import TrainingState
from lockstep.training.sums import MetricSums
from lockstep.training.weights import load_weights
from lockstep_api.train import Strategy

Averaging = Literal["logits", "probabilities"]


def ensemble_metrics(logits: Tensor, targets: Tensor, averaging: Averaging) -> dict[str, Tensor]:
    """`logits` has one more dimension in front, for the models."""
    if averaging == "logits":
        return classification(logits.mean(0), targets)
    log_mean = logits.log_softmax(2).logsumexp(0) - math.log(len(logits))
    return {"loss": functional.nll_loss(log_mean, targets), **accuracies(log_mean, targets)}


def _open_run(location: str, weights: str, params: dict[str, Any]) -> TrainingState:
    folder = Folder(location)
    train = record.read_train(folder)
    update = {"params": train.params | params, "compile": False, "strategy": Strategy()}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    state = build_state(train.model_copy(update=update), device)
    with state.registry.commit():
        load_weights(state.exported_model, folder.url(weights), [], "the run's weights")
    return state


def evaluate_runs(
    locations: Sequence[str], weights: str, averaging: Averaging, params: dict[str, Any]
) -> dict[str, float]:
    states = [_open_run(location, weights, params) for location in locations]
    if not states[0].plan.validates:
        raise BadInput(f"the recipe of {locations[0]} has no validation data")
    if len(states) == 1:
        shard = evaluation.score_shard(states[0], 0, 1, lambda *_: None)
    else:
        shard = _score_together(states, locations, averaging)
    scores = evaluation.combine(states[0].recipe, [shard])
    return {**scores.metrics, "validationSamples": scores.samples}


def _logits(state: TrainingState, inputs: Any, targets: Tensor) -> Tensor:
    if heads_in(state.model):
        raise ValueError("a model with a sharded head gives embeddings, not class scores")
    outputs: Tensor = state.exported_model(inputs).float()
    one_label_each = not targets.is_floating_point() and targets.dim() == 1
    # Cross entropy would also take a regression's numbers, and score them as nonsense.
    if state.recipe.loss and not (one_label_each and outputs.dim() == 2 and outputs.shape[1] > 1):
        raise ValueError("the model must output class scores, and each sample have one label")
    return outputs


def _score_together(
    states: list[TrainingState], locations: Sequence[str], averaging: Averaging
) -> evaluation.Shard:
    totals, samples = MetricSums(), 0
    with contextlib.ExitStack() as stack:
        for state in states:
            stack.enter_context(evaluation.evaluating(state))
        for batch in evaluation.validation_batches(states[0], 0, 1):
            samples += batch.size
            if not batch.targets:
                continue
            try:
                inputs, targets = split_batch(batch.data)
                logits = torch.stack([_logits(state, inputs, targets) for state in states])
                totals.add(ensemble_metrics(logits, targets, averaging), batch.targets)
            except (BadInput, RuntimeError, AttributeError, TypeError, ValueError) as error:
                raise BadInput(
                    "several runs are scored as one ensemble, which needs classifiers that fit the"
                    f" data of {locations[0]}; evaluate them one by one ({error})"
                ) from None
    return evaluation.Shard(totals.to_host(), samples)
