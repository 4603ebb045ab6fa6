"""Reports a Trainer's every step. The Trainer itself logs only every 500 by default."""

import contextlib
from typing import Any

from transformers import TrainerCallback

from lockstep.integrations.hooks import never_raising
from lockstep.reporting.client import report
from lockstep.script import session

_NAMES = {"eval_loss": "validation_loss", "eval_accuracy": "validation_accuracy"}
_OF_STEP = "step", "loss", "learning_rate", "epoch"


@never_raising
class Reporter(TrainerCallback):
    """It uses nothing that an older transformers lacks."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loss: Any = 0
        self._learning_rate: Any = None
        training_step = trainer.training_step

        def training_step_with_loss(*arguments: Any, **options: Any) -> Any:
            loss = training_step(*arguments, **options)
            with contextlib.suppress(AttributeError, TypeError, RuntimeError):
                self._loss = self._loss + loss.detach()
            return loss

        trainer.training_step = training_step_with_loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Of a protected training, the true step is known only once that is restored.
        if agent := session.connect():
            agent.note({"total_steps": state.max_steps})
            if not agent.has_resumed:
                agent.begin_at(state.global_step)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._loss = 0
        self._learning_rate = self._trainer.optimizer.param_groups[0]["lr"]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metrics = {"epoch": state.epoch, "loss": self._loss, "learning_rate": self._learning_rate}
        report(state.global_step, total_steps=state.max_steps, **metrics)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if agent := session.current():
            agent.beat_if_training()

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        logs = {_NAMES.get(name, name): value for name, value in objects["logs"].items()}
        if agent := session.current():
            agent.note({name: value for name, value in logs.items() if name not in _OF_STEP})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if agent := session.current():
            agent.end_training()
