"""A recipe with its optimizer and counters: all that a step works on, whatever the strategy."""

import contextlib

import torch
from torch import nn

from lockstep.optim.schedules import learning_rate_factor
from lockstep.recipe import Recipe
from lockstep.training.buffers import Buffers
from lockstep.training.counters import Counters
from lockstep.training.objective import Objective
from lockstep.training.plan import Plan
from lockstep_api.train import Train

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Learner:
    """What a strategy is given. `TrainingState` adds the strategy and the registry."""

    def __init__(
        self, recipe: Recipe, plan: Plan, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self.recipe, self.plan, self.optimizer, self.device = recipe, plan, optimizer, device
        self.train: Train = plan.train
        self.model = recipe.model
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.buffers = Buffers(self.model)
        self.objective = Objective(recipe, self.train.label_smoothing)
        self.counters = Counters()
        self.counters.reset_loss_scale(self.train.precision)
        self._peak_rates = [float(group["lr"]) for group in optimizer.param_groups]

    @property
    def exported_model(self) -> nn.Module:
        return self.model if self.recipe.evaluation_model is None else self.recipe.evaluation_model

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = _AUTOCAST.get(self.train.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def set_learning_rate(self, step: int) -> float:
        """Without a schedule the rate is left alone, so that a recipe may steer it itself."""
        groups, schedule, plan = self.optimizer.param_groups, self.train.schedule, self.plan
        if schedule.name != "constant" or schedule.warmup_steps or schedule.warmup_epochs:
            factor = learning_rate_factor(schedule, step, plan.steps_per_epoch, plan.total_steps)
            for group, peak in zip(groups, self._peak_rates, strict=True):
                group["lr"] = peak * factor
        return float(groups[0]["lr"])
