"""Reports a Lightning Trainer's every step."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.integrations.hooks import never_raising
from lockstep.reporting.client import report
from lockstep.script import session

_NAMES = {
    "train_loss": "loss",
    "train_acc": "accuracy",
    "train_accuracy": "accuracy",
    "val_acc": "validation_accuracy",
    "valid_loss": "validation_loss",
}


def _logged(metrics: Mapping[str, Any]) -> dict[str, Any]:
    plain = ((name.replace("/", "_"), value) for name, value in metrics.items() if name != "step")
    return {_NAMES.get(name, name): value for name, value in plain}


@never_raising
class Reporter:
    """Reports each step's loss and learning rate, and whatever the module logs."""

    _total: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if agent := session.connect():
            if not agent.has_resumed:
                agent.begin_at(trainer.global_step)
            # `estimated_stepping_batches` knows nothing of a module that steps by itself.
            steps = trainer.estimated_stepping_batches if module.automatic_optimization else -1
            total = steps if 0 < steps < math.inf else trainer.max_steps
            self._total = total if total > 0 else None
            agent.note({"total_steps": self._total})

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._rate = next((one.param_groups[0].get("lr") for one in trainer.optimizers), None)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning has divided it among the batches of a step.
        passes = trainer.accumulate_grad_batches
        own = {"loss": loss * passes} if isinstance(loss, torch.Tensor) else {}
        own |= {"learning_rate": self._rate, "epoch": trainer.current_epoch}
        own["total_steps"] = self._total
        report(trainer.global_step, **_logged(trainer.callback_metrics) | own)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if agent := session.current():
            agent.beat_if_training()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if (agent := session.current()) and not trainer.sanity_checking:
            agent.note({k: v for k, v in _logged(trainer.callback_metrics).items() if k != "loss"})

    on_test_end = on_validation_end

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if agent := session.current():
            agent.note({"epoch": trainer.current_epoch})
            agent.end_training()
