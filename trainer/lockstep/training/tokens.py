"""The metrics that only a language model has."""

import math

import torch

from lockstep.recipe import Recipe


class TokenRecipe(Recipe):
    """Its loss is a cross entropy per token, and its `count` counts those tokens."""

    dtype: torch.dtype | None = None
    """Under FSDP, the type to which each block's weights are cast as it is sharded."""


def with_perplexity(recipe: Recipe, metrics: dict[str, float]) -> dict[str, float]:
    """It is no mean over batches, so the loss function cannot return it."""
    if not (isinstance(recipe, TokenRecipe) and "loss" in metrics):
        return metrics
    return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}
