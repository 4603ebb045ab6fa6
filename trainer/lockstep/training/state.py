"""Everything that a step changes, as the items of a registry."""

from collections.abc import Mapping
from typing import Any

import torch

from lockstep.recipe import Recipe
from lockstep.state.layouts import Replicated
from lockstep.state.registry import Agreement, Named, Registry
from lockstep.training import items
from lockstep.training.learner import Learner
from lockstep.training.plan import Plan
from lockstep.training.strategies import STRATEGIES
from lockstep.training.tracking.closures import Closures
from lockstep.training.tracking.collectors import Collectors
from lockstep.training.tracking.generators import RecipeGenerators
from lockstep.training.weights import load_weights


class TrainingState(Learner):
    """A learner with its strategy, and the registry through which both are saved and restored."""

    def __init__(
        self, recipe: Recipe, plan: Plan, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        super().__init__(recipe, plan, optimizer, device)
        name = self.train.strategy.name
        self.strategy = strategy = STRATEGIES[name](self)
        self._settings = settings = items.Settings(self)
        self.collectors = Collectors(recipe, self.modules, self.is_own)
        self.closures = Closures(recipe, optimizer, self.is_own)
        self.generators = RecipeGenerators(recipe, optimizer, self.modules, self.is_own)
        self.unwritten_best = items.UnwrittenBest()
        self.registry = registry = Registry(device, self.modules, self.side_effects)
        # The names are the keys of a checkpoint.
        layout = strategy.layout
        registry.add("settings", settings, layout, Agreement.NONE)
        registry.add("attributes", self.attributes, layout, Agreement.EXPECTED)
        registry.add("trainable", items.Trained(self, settings), layout)
        registry.add("model", items.Model(self.model), layout)
        registry.add("optimizer", items.Optimizer(optimizer, settings), layout)
        registry.add("state", items.RecipeState(recipe.state), layout)
        registry.add("closures", self.closures, layout, Agreement.NONE)
        registry.add("sideEffects", self.side_effects, layout, Agreement.NONE)
        registry.add("books", items.Counters(self, settings), layout, Agreement.NONE)
        registry.add("best", self.unwritten_best, Replicated(), Agreement.NONE)
        registry.add("strategy", _ByName({name: strategy}), Replicated())

    def load_initial_weights(self) -> None:
        if source := self.train.init_from:
            with self.registry.commit():
                load_weights(self.model, source.path, source.exclude, "spec.train.initFrom.path")

    def notices(self) -> list[str]:
        if self._settings.changed("optimizer"):
            return ["the optimizer is a different one, so its state starts afresh"]
        return []


class _ByName(Named):
    """A strategy gets nothing of what another strategy saved."""

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict({name: {} for name in self._items} | dict(saved))
