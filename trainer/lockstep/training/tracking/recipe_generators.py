"""A recipe's own random number generators. They are seeded wherever the global ones are."""

from collections.abc import Mapping

import torch

from lockstep.recipe import Recipe
from lockstep.tracking import reach
from lockstep.tracking.generators import Generators, is_generator
from lockstep.training import seeds


class RecipeGenerators:
    """Those of the data sets and of the forward passes. One that only `on_step` uses is saved."""

    def __init__(
        self,
        recipe: Recipe,
        optimizer: torch.optim.Optimizer,
        modules: Mapping[str, torch.nn.Module],
        is_own: reach.Predicate,
    ) -> None:
        data = {"train": recipe.train_data, "test": recipe.validation_data, "": recipe.collate}
        self.of_data = Generators(reach.walk_data(data, is_own))
        roots = reach.settings_of(reach.submodules(modules))
        roots |= {f"optimizer.{k}": v for k, v in vars(optimizer).items() if is_generator(v)}
        self.of_passes = Generators(reach.walk_own({"loss": recipe.loss, **roots}, is_own))

    def align(self, seed: int, step: int) -> None:
        """Between steps they are alike on all ranks, since they may be part of the state."""
        self.of_data.seed(seed, seeds.ITEM, step)
        self.of_passes.seed(seed, seeds.UPDATE, step)
