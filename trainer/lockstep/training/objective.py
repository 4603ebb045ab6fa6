"""Runs the recipe's loss, or cross entropy, and checks what comes back."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lockstep.errors import BadInput
from lockstep.recipe import Recipe
from lockstep.training.targets import IGNORED

MAX_METRICS = 32
_MAX_NAME = 48


def accuracies(scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
    if targets.is_floating_point():
        targets = targets.argmax(1)
    best = scores.detach().topk(min(5, scores.shape[1]), 1).indices
    if best.is_cpu:
        top1, top5 = _accuracies_on_host(best.numpy(), targets.numpy())
    else:
        hits, count = best == targets.unsqueeze(1), (targets != IGNORED).sum()
        top1, top5 = hits[:, 0].sum() / count, hits.sum() / count
    return {"accuracy": top1, "top5Accuracy": top5}


def _accuracies_on_host(best: NDArray[Any], targets: NDArray[Any]) -> list[Tensor]:
    """torch's operators would take as long for this as a small model's forward pass."""
    hits, count = best == targets[:, None], np.count_nonzero(targets != IGNORED) or math.nan
    return [torch.scalar_tensor(np.count_nonzero(some) / count) for some in (hits[:, 0], hits)]


def split_batch(batch: Any) -> tuple[Any, Tensor]:
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Tensor)):
        raise BadInput(
            "the default loss needs samples that are (input, target) pairs:"
            " change the data, or give the Recipe a loss"
        )
    inputs, targets = batch
    return inputs, targets if targets.is_floating_point() else targets.long()


def classification(logits: Tensor, targets: Tensor, smoothing: float = 0) -> dict[str, Tensor]:
    if logits.dim() < 2 or logits.shape[1] < 2:
        raise BadInput(
            "the default loss needs a score for each of 2 or more classes, and the model gives"
            f" shape {list(logits.shape)}: give the Recipe a loss"
        )
    try:
        loss = functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    except IndexError:
        classes = logits.shape[1]
        stray = targets[((targets < 0) & (targets != IGNORED)) | (targets >= classes)]
        if not len(stray):
            raise
        raise BadInput(
            f"label {int(stray[0])} is out of range: the model has {classes} outputs,"
            f" so labels must be 0 to {classes - 1}"
        ) from None
    return {"loss": loss, **accuracies(logits, targets)}


class Objective:
    """Gives a batch's loss and other metrics, each as a scalar tensor."""

    def __init__(self, recipe: Recipe, smoothing: float = 0) -> None:
        self._loss, self._smoothing = recipe.loss, smoothing

    def __call__(
        self, model: Callable[..., Any], batch: Any, *, training: bool
    ) -> dict[str, Tensor]:
        if self._loss is None:
            inputs, targets = split_batch(batch)
            if not isinstance(logits := model(inputs), Tensor):
                raise BadInput(
                    f"the default loss needs a tensor from the model, not {type(logits).__name__}:"
                    " give the Recipe a loss"
                )
            return classification(logits, targets, self._smoothing if training else 0)
        result = self._loss(model, batch)
        metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        loss = metrics.get("loss")
        if not isinstance(loss, Tensor):
            raise BadInput("Recipe.loss must return a tensor, or a dict with a tensor under 'loss'")
        return checked_metrics(metrics, loss.device, "Recipe.loss")


def checked_metrics(metrics: object, device: torch.device, source: str) -> dict[str, Tensor]:
    if not isinstance(metrics, Mapping):
        raise BadInput(f"{source} must return a dict of metrics, not {type(metrics).__name__}")
    if len(metrics) > MAX_METRICS:
        raise BadInput(f"{source} returned {len(metrics)} metrics: at most {MAX_METRICS} fit")
    return {name: _scalar(name, value, device, source) for name, value in metrics.items()}


def _scalar(name: object, value: object, device: torch.device, source: str) -> Tensor:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
        raise BadInput(f"{source}: name metrics with 1 to {_MAX_NAME} characters, not {name!r}")
    if isinstance(value, Real):
        return torch.full((), float(value), dtype=torch.float64, device=device)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise BadInput(f"{source} must give one number, such as a mean, for {name!r}, not {found}")
    # FSDP warns of a view among its outputs.
    return (value.reshape(()).clone() if value.dim() else value).to(device)
