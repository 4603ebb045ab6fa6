"""Everything that a step changes, which is what is checkpointed and sent to newcomers."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep import packing
from lockstep.errors import BadInput
from lockstep.nn.sync_batch_norm import SyncBatchNorm
from lockstep.optim.schedules import learning_rate_factor
from lockstep.recipe import Recipe
from lockstep.runs.weights import load_weights
from lockstep.strategies import STRATEGIES
from lockstep.training import placement
from lockstep.training.books import INITIAL_LOSS_SCALE, Books
from lockstep.training.buffers import Buffers
from lockstep.training.heads import Heads
from lockstep.training.objective import Objective
from lockstep.training.overlap import compile_in_buckets
from lockstep.training.plan import Plan
from lockstep_api.train import Train

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TrainingState:
    def __init__(
        self, recipe: Recipe, plan: Plan, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self.recipe, self.plan, self.optimizer, self.device = recipe, plan, optimizer, device
        self.train: Train = plan.train
        self.model = recipe.model
        self._compiled: dict[int | None, Callable[..., Any]] = {}
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.buffers = Buffers(self.model)
        self.objective = Objective(recipe, self.train.label_smoothing)
        self.synced_norms = [m for m in self.model.modules() if isinstance(m, SyncBatchNorm)]
        self.heads = Heads(recipe)
        self.model_communicates = bool(self.synced_norms or self.heads)
        self.parted = bool(self.heads) or STRATEGIES[self.train.strategy.name].ranks_differ
        """Whether each rank holds something that no other does."""
        is_plain_restart = device.type == "cuda" and self.train.recovery == "checkpoint"
        self.resumes_each_round = self.parted or is_plain_restart
        """Whether it outlives a round only in a checkpoint."""
        self.strategy_tensors: dict[str, list[torch.Tensor]] = {}
        self.books = Books(loss_scale=self._initial_loss_scale)
        self.changed = False
        """Whether it is no longer as the recipe built it."""
        self.torn = False
        """Whether a change was begun and not finished. Such a state is of no use to anyone."""
        self._settings = [_settings_of(group) for group in optimizer.param_groups]
        self._peak_rates = [float(group["lr"]) for group in optimizer.param_groups]

    @property
    def _initial_loss_scale(self) -> float:
        return INITIAL_LOSS_SCALE if self.train.precision == "fp16" else 1

    @property
    def exported_model(self) -> nn.Module:
        return self.model if self.recipe.evaluation_model is None else self.recipe.evaluation_model

    def forward(self, bucket_bytes: int | None) -> Callable[..., Any]:
        """The model to call in training. A compiled one is split at buckets of that size."""
        if not self.train.compile:
            return self.model
        if bucket_bytes not in self._compiled:
            self._compiled[bucket_bytes] = (
                compile_in_buckets(self.model, bucket_bytes)
                if bucket_bytes
                else torch.compile(self.model)
            )
        return self._compiled[bucket_bytes]

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = _AUTOCAST.get(self.train.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        self.torn = self.changed = True
        yield
        self.torn = False

    def set_learning_rate(self, step: int) -> float:
        """Without a schedule the rate is left alone, so that a recipe may steer it itself."""
        groups, schedule, plan = self.optimizer.param_groups, self.train.schedule, self.plan
        if schedule.name != "constant" or schedule.warmup_steps or schedule.warmup_epochs:
            factor = learning_rate_factor(schedule, step, plan.steps_per_epoch, plan.total_steps)
            for group, peak in zip(groups, self._peak_rates, strict=True):
                group["lr"] = peak * factor
        return float(groups[0]["lr"])

    def export(self) -> dict[str, Any]:
        """Shares its tensors with the live state."""
        exported: dict[str, Any] = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "state": {name: item.state_dict() for name, item in self.recipe.state.items()},
            "strategy": {self.train.strategy.name: self.strategy_tensors},
            "books": dataclasses.asdict(self.books),
            "settings": {
                "optimizer": self._optimizer_shape(),
                "groups": self._settings,
                "schedule": self.train.schedule.to_json(),
                "precision": self.train.precision,
                "samples": self.plan.samples,
            },
        }
        if self.device.type == "cuda":
            exported["onGpu"] = placement.names_on_gpu(self.recipe, exported)
        return exported

    def _optimizer_shape(self) -> list[Any]:
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        return [type(self.optimizer).__name__, *sizes]

    def load(self, saved: dict[str, Any]) -> list[str]:
        """Settings that have changed since `saved` win. Returns what the user should know."""
        settings, notices = saved["settings"], []
        if settings["samples"] != self.plan.samples:
            raise BadInput(
                f"the training data have {self.plan.samples} samples here, and had"
                f" {settings['samples']} when the run began: restore them, or use a new folder"
            )
        if missing := self.recipe.state.keys() - saved["state"].keys():
            raise BadInput(
                f"the checkpoint has no Recipe.state[{min(missing)!r}]: use a new folder"
            )
        if self.device.type == "cuda":
            # A state from CPUs does not say, so each tensor goes where the recipe has it now.
            names = (saved if "onGpu" in saved else self.export())["onGpu"]
            saved = placement.move_to_gpu(saved, names, self.device)
        with self.changing():
            try:
                self.model.load_state_dict(saved["model"])
            except RuntimeError as error:
                cure = "restore the recipe's code, or use a new folder"
                raise BadInput(f"the saved state does not fit the model; {cure}\n{error}") from None
            if settings["optimizer"] == self._optimizer_shape():
                self._load_optimizer(saved["optimizer"], settings)
            else:
                self.optimizer.state.clear()
                notices.append("the optimizer is a different one, so its state starts afresh")
            for name, item in self.recipe.state.items():
                item.load_state_dict(saved["state"][name])
            kept = saved.get("strategy", {}).get(self.train.strategy.name, {})
            self.strategy_tensors = packing.map_tensors(kept, lambda _, t: t.to(self.device))
            vars(self.books).update(saved["books"])
            if settings["precision"] != self.train.precision:
                self.books.loss_scale = self._initial_loss_scale
        return notices

    def _load_optimizer(self, saved: dict[str, Any], then: dict[str, Any]) -> None:
        new_schedule = then["schedule"] != self.train.schedule.to_json()
        for index, group in enumerate(saved["param_groups"]):
            for key, value in self._settings[index].items():
                if value != then["groups"][index].get(key) or (key == "lr" and new_schedule):
                    group[key] = json.loads(value)
        self.optimizer.state.clear()  # or the device would hold the old moments beside the new
        self.optimizer.load_state_dict(saved)
        # Tensors travel contiguously, and fused kernels need them laid out like their parameter.
        for parameter, moments in self.optimizer.state.items():
            for key, moment in moments.items():
                alike = isinstance(moment, torch.Tensor) and moment.shape == parameter.shape
                if alike and moment.stride() != parameter.stride():
                    moments[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)

    def load_initial_weights(self) -> None:
        if source := self.train.init_from:
            with self.changing():
                load_weights(self.model, source.path, source.exclude, "spec.train.initFrom.path")


def _settings_of(group: dict[str, Any]) -> dict[str, str]:
    plain = (bool, int, float, str, list, tuple)
    chosen = {key: v for key, v in group.items() if key != "params" and isinstance(v, plain)}
    return {key: json.dumps(value, default=str) for key, value in chosen.items()}
