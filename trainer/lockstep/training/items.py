"""The built-in loop's items of state, where loading one takes more than `load_state_dict`.

A job that resumes a run may have other settings than the one that saved it. The new ones win.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.errors import BadInput
from lockstep.recipe import Stateful
from lockstep.state.dtensors import ShardedModule
from lockstep.state.registry import Named
from lockstep.training import counters as counting
from lockstep.training.learner import Learner
from lockstep.training.sources.orders import Shuffled
from lockstep.training.tracking.buffers import fit_buffers
from lockstep.training.tracking.captured import CAPTURED


class Settings:
    """The settings under which the state was saved. It is loaded first, and the others ask it."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.groups = [_settings_of(group) for group in learner.optimizer.param_groups]
        self._sizes = [len(group["params"]) for group in learner.optimizer.param_groups]
        self.saved = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        optimizer, train = self._learner.optimizer, self._learner.train
        return {
            "optimizer": [type(optimizer).__name__, *self._sizes],
            "groups": self.groups,
            "schedule": train.schedule.to_json(),
            "precision": train.precision,
            "samples": self._learner.source.samples,
            "source": self._learner.source.kind,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if (then := saved.get("source", Shuffled.kind)) != (now := self._learner.source.kind):
            raise BadInput(
                f"the run began with {then}, and now has {now}: restore the recipe's code, or use a"
                " new folder"
            )
        if saved["samples"] != (samples := self._learner.source.samples):
            raise BadInput(
                f"the training data have {samples} samples here, and had"
                f" {saved['samples']} when the run began: restore them, or use a new folder"
            )
        self.saved = saved

    def changed(self, name: str) -> bool:
        return bool(self.saved[name] != self.state_dict()[name])


def _settings_of(group: dict[str, Any]) -> dict[str, str]:
    plain = (bool, int, float, str, list, tuple)
    chosen = {key: v for key, v in group.items() if key != "params" and isinstance(v, plain)}
    return {key: json.dumps(value, default=str) for key, value in chosen.items()}


class Model:
    """The model's weights and buffers."""

    def __init__(self, model: torch.nn.Module, view: ShardedModule | None) -> None:
        self._model, self._view = model, view

    def state_dict(self) -> dict[str, Any]:
        return (self._view or self._model).state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        fit_buffers(self._model, saved)
        try:
            self._model.load_state_dict(saved)
        except RuntimeError as error:
            cure = "restore the recipe's code, or use a new folder"
            raise BadInput(f"the saved state does not fit the model; {cure}\n{error}") from None


class Trained:
    """Which parameters are trained, and in which groups."""

    def __init__(self, learner: Learner, settings: Settings) -> None:
        self._trainable, self._settings = learner.trainable, settings

    def state_dict(self) -> dict[str, Any]:
        return self._trainable.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trainable.load(saved, with_groups=not self._settings.changed("optimizer"))


class Optimizer:
    """The optimizer's state. Another kind of optimizer starts afresh."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self._optimizer, self._settings = optimizer, settings

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        optimizer, settings = self._optimizer, self._settings
        optimizer.state.clear()  # first, or the device would hold the old moments beside the new
        if settings.changed("optimizer"):
            return
        new_schedule = settings.changed("schedule")
        groups = zip(saved["param_groups"], settings.groups, settings.saved["groups"], strict=False)
        for group, now, then in groups:
            for key, value in now.items():
                if value != then.get(key) or (key == "lr" and new_schedule):
                    group[key] = json.loads(value)
        optimizer.load_state_dict(saved)
        # Tensors travel contiguously, and fused kernels need them laid out like their parameter.
        for parameter, moments in optimizer.state.items():
            for key, moment in moments.items():
                alike = isinstance(moment, torch.Tensor) and moment.shape == parameter.shape
                if alike and moment.stride() != parameter.stride():
                    moments[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)


class RecipeState(Named):
    """The objects in `Recipe.state`."""

    def __init__(self, items: Mapping[str, Stateful], views: Mapping[str, ShardedModule]) -> None:
        super().__init__(items)
        self._views = views

    def state_dict(self) -> dict[str, Any]:
        return {
            n: self._views.get(f"state/{n}", item).state_dict() for n, item in self._items.items()
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if missing := [n for n in self._items if n not in saved and not n.startswith(CAPTURED)]:
            raise BadInput(
                f"the checkpoint has no Recipe.state[{min(missing)!r}]: use a new folder"
            )
        for name, item in self._items.items():
            if isinstance(item, torch.nn.Module):
                fit_buffers(item, saved.get(name, {}))
            if name in saved:
                item.load_state_dict(saved[name])


class UnwrittenBest:
    """The best weights while storage refuses them, so that they outlive the writer."""

    weights: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights} if self.weights else {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.weights = saved.get("weights")


class Counters:
    """The step, the last metrics and the loss scale. Checkpoints call the metrics "figures"."""

    def __init__(self, learner: Learner, settings: Settings) -> None:
        self._learner, self._settings = learner, settings

    def state_dict(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self._learner.counters)
        saved["figures"] = saved.pop("metrics")
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        counters, saved = self._learner.counters, dict(saved)
        vars(counters).update(vars(counting.Counters()) | {"metrics": saved.pop("figures")} | saved)
        if "epoch" not in saved:  # format 1, in which all epochs are alike
            counters.epoch, done = divmod(counters.step, self._learner.plan.steps_per_epoch or 1)
            counters.epoch_began = counters.step - done
        if self._settings.changed("precision"):
            counters.reset_loss_scale(self._learner.train.precision)
