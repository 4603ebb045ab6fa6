"""A recipe with its optimizer and counters: all that a step works on, whatever the strategy."""

import contextlib
from typing import Any

import torch
from torch import nn

from lockstep.errors import BadInput
from lockstep.optim.schedules import learning_rate_factor
from lockstep.recipe import Recipe
from lockstep.tracking.reach import own_code
from lockstep.training.counters import Counters
from lockstep.training.objective import Objective
from lockstep.training.plan import Plan
from lockstep.training.sources.orders import Sampled, Shuffled
from lockstep.training.sources.stream import Stream
from lockstep.training.tracking.attributes import Attributes
from lockstep.training.tracking.buffers import Buffers
from lockstep.training.tracking.side_effects import SideEffects
from lockstep.training.tracking.trainable import Trainable
from lockstep_api.train import Train

Source = Shuffled | Sampled | Stream

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
LR_MULTIPLIER = "lr_multiplier"
"""A key of a parameter group, by which a recipe scales the scheduled rate."""


class Learner:
    """What a strategy is given. `TrainingState` adds the strategy and the registry."""

    def __init__(
        self,
        recipe: Recipe,
        plan: Plan,
        source: Source,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        root: nn.Module | None = None,
    ) -> None:
        self.root = root
        """Under FSDP, the module that holds all others."""
        self.recipe, self.plan, self.optimizer, self.device = recipe, plan, optimizer, device
        self.source = source
        self.train: Train = plan.train
        self.model = recipe.model
        self.is_own = own_code(self.train.recipe)
        items = {f"state/{name}": item for name, item in recipe.state.items()}
        self.modules = {"model": self.model} | {
            k: v for k, v in items.items() if isinstance(v, nn.Module)
        }
        """By their paths in an exported state."""
        self.buffers = Buffers(self.modules, device)
        self.attributes = Attributes(self.modules, optimizer, self.is_own)
        self.trainable = Trainable(self.modules, optimizer, self.train)
        self.parameters = self.trainable.reduced
        objects = {path: item for path, item in items.items() if path not in self.modules}
        parts = self.buffers, self.attributes, self.trainable
        self.side_effects = SideEffects(self.modules, objects, parts)
        self.objective = Objective(recipe, self.train.label_smoothing)
        self.counters = Counters()
        self.counters.reset_loss_scale(self.train.precision)
        self._peak_rates = list(map(_rate_of, optimizer.param_groups))
        if self.has_schedule and any(g.get("lr") is None for g in optimizer.param_groups):
            raise BadInput(
                "Recipe.optimizer has no learning rate for spec.train.schedule to change: give it"
                " an lr, or remove the schedule"
            )

    @property
    def exported_model(self) -> nn.Module:
        return self.model if self.recipe.evaluation_model is None else self.recipe.evaluation_model

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = _AUTOCAST.get(self.train.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    @property
    def has_schedule(self) -> bool:
        schedule = self.train.schedule
        return bool(schedule.name != "constant" or schedule.warmup_steps or schedule.warmup_epochs)

    def set_learning_rate(self, step: int) -> float:
        """Without a schedule the rate is left alone, so that a recipe may steer it itself."""
        groups, plan, peaks = self.optimizer.param_groups, self.plan, self._peak_rates
        factor = learning_rate_factor(
            self.train.schedule,
            step,
            self.counters.epoch,
            plan.steps_per_epoch or 0,
            plan.total_steps or 0,
        )
        for index, group in enumerate(groups):
            if self.has_schedule or LR_MULTIPLIER in group:
                # A group that the recipe adds later has its peak as torch's schedulers keep it.
                peak = (
                    peaks[index]
                    if index < len(peaks)
                    else group.setdefault("initial_lr", group["lr"])
                )
                group["lr"] = peak * factor * group.get(LR_MULTIPLIER, 1)
        return _rate_of(groups[0])


def _rate_of(group: dict[str, Any]) -> float:
    """0 for an optimizer that computes its own, as Adafactor does."""
    return float(group.get("lr") or 0)
