"""Everything that a step changes, as the items of a registry."""

from collections.abc import Mapping
from typing import Any

import torch

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.recipe import Recipe
from lockstep.recovery.context import Tracked
from lockstep.state import transfer
from lockstep.state.frozen import Frozen
from lockstep.state.layouts import Replicated
from lockstep.state.registry import Agreement, Named, Registry
from lockstep.training import items
from lockstep.training.learner import Learner, Source
from lockstep.training.plan import Plan
from lockstep.training.sources.orders import Sampled
from lockstep.training.sources.shards import is_stream, shards_of
from lockstep.training.strategies import STRATEGIES
from lockstep.training.tracking.closures import Closures
from lockstep.training.tracking.collectors import Collectors
from lockstep.training.tracking.recipe_generators import RecipeGenerators
from lockstep.training.weights import load_weights


class TrainingState(Learner):
    """A learner with its strategy, and the registry through which both are saved and restored."""

    def __init__(
        self,
        recipe: Recipe,
        plan: Plan,
        source: Source,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        root: torch.nn.Module | None = None,
    ) -> None:
        super().__init__(recipe, plan, source, optimizer, device, root)
        data = recipe.validation_data
        self.validation_shards = shards_of(data, "validation_data") if is_stream(data) else None
        name = self.train.strategy.name
        self.strategy = strategy = STRATEGIES[name](self)
        self._settings = settings = items.Settings(self)
        self.collectors = Collectors(recipe, self.modules, self.is_own)
        self.closures = Closures(recipe, optimizer, self.is_own)
        self.generators = RecipeGenerators(recipe, optimizer, self.modules, self.is_own)
        self.frozen = Frozen(self.modules)
        self.unwritten_best = items.UnwrittenBest()
        optimizers = {"optimizer": optimizer}
        self.registry = registry = Registry(device, self.modules, optimizers, self.side_effects)
        # The names are the keys of a checkpoint.
        layout = strategy.layout
        registry.add("settings", settings, layout, Agreement.NONE)
        registry.add("attributes", self.attributes, layout, Agreement.EXPECTED)
        registry.add("trainable", items.Trained(self, settings), layout)
        registry.add("model", items.Model(self.model, strategy.views.get("model")), layout)
        registry.add("optimizer", items.Optimizer(optimizer, settings), layout)
        registry.add("state", items.RecipeState(recipe.state, strategy.views), layout)
        registry.add("frozen", self.frozen, Replicated(), Agreement.NONE)
        registry.add("closures", self.closures, layout, Agreement.NONE)
        registry.add("sideEffects", self.side_effects, layout, Agreement.NONE)
        registry.add("books", items.Counters(self, settings), layout, Agreement.NONE)
        registry.add("data", source, layout)
        registry.add("best", self.unwritten_best, Replicated(), Agreement.NONE)
        registry.add("strategy", _ByName({name: strategy}), Replicated())

    def in_group(self, group: Group) -> "TrainingState":
        return self

    def tracked(self) -> Tracked:
        def step_of(saved: dict[str, Any]) -> tuple[int, bool]:
            return saved["books"]["step"], saved["books"]["evaluated"]

        return Tracked(self.registry, self.frozen, self.counters, step_of, self.registry.load)

    def initialise(self, group: Group) -> None:
        """At the start of a run all ranks take rank 0's state, in case builds differ."""
        frozen, registry = self.frozen, self.registry

        def share(state: dict[str, Any]) -> dict[str, Any]:
            sent = frozen.leave_out(state, frozen.unchanged(state, frozen.rebuildable))
            received = transfer.share(group, sent, registry.receiving_in_place())
            return frozen.put_back(received, _never) if group.rank else state

        place = Place(group.rank, group.size)
        registry.initialise(
            place, group.rank == 0, lambda: self._load_initial_weights(group), share
        )

    def _load_initial_weights(self, group: Group) -> None:
        self.strategy.align_replicas(group)
        if source := self.train.init_from:
            with self.registry.commit():
                load_weights(self.model, source.path, source.exclude, "spec.train.initFrom.path")
                self.frozen.at_start = self.frozen.current()

    def draw_order(self) -> None:
        """If an epoch is about to begin, and the recipe has a sampler."""
        order, epoch = self.source, self.counters.epoch
        if isinstance(order, Sampled) and not (
            order.is_known(epoch) or self.plan.is_over(self.counters)
        ):
            with self.registry.commit(), self.closures.watching("Recipe.sampler"):
                order.draw(epoch)

    def why_ended(self) -> str | None:
        """If the state that was loaded leaves this job nothing to train: the cure."""
        if (counters := self.counters).stop:
            return (
                f"the recipe stopped the run at step {counters.step}; spec.train.initFrom takes"
                " its weights to a new one"
            )
        return "raise spec.train.epochs or steps" if self.plan.is_over(counters) else None

    def notices(self) -> list[str]:
        if self._settings.changed("optimizer"):
            return ["the optimizer is a different one, so its state starts afresh"]
        return []


def _never(name: str, _: int) -> torch.Tensor:
    raise AssertionError(f"{name} was left out, though this rank lacks it")


class _ByName(Named):
    """A strategy gets nothing of what another strategy saved."""

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict({name: {} for name in self._items} | dict(saved))
