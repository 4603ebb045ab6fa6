"""The metrics that only a language model has."""

import math

from lockstep.recipe import Recipe


class TokenRecipe(Recipe):
    """Its loss is a cross entropy per token, and its `count` counts those tokens."""


def with_perplexity(recipe: Recipe, metrics: dict[str, float]) -> dict[str, float]:
    """It is no mean over batches, so the loss function cannot return it."""
    if not (isinstance(recipe, TokenRecipe) and "loss" in metrics):
        return metrics
    return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}
