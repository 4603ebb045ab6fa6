"""For the Hugging Face Trainer: `trainer.train(resume_from_checkpoint=resume(trainer))`."""

import dataclasses
import functools
import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from lockstep.errors import BadInput
from lockstep.recovery.recovery import Recovery
from lockstep.reporting.client import report
from lockstep.script import items, session
from lockstep.script.state import ScriptState, join_round, refuse_if_sharded

__all__ = ["resume"]

_NAMES = {"eval_loss": "validation_loss", "eval_accuracy": "validation_accuracy"}
_DUE = "should_log", "should_evaluate", "should_save", "should_training_stop"
_LOSS_COUNTERS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"


def resume(trainer: Any, *, checkpoint_every_seconds: float = 300) -> str | None:
    """Commits each of the Trainer's steps, and returns the checkpoint from which it is to go on."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise BadInput(
            "lockstep's resume needs the whole model on every rank, which DeepSpeed and FSDP shard:"
            " remove the call, and use the Trainer's own checkpoints"
        )
    if not (hasattr(trainer, "_run_epoch") and hasattr(trainer, "get_resumed_dataloader")):
        raise BadInput("lockstep's resume needs a newer transformers: install version 5.27")
    committer = _Committer(trainer, join_round(checkpoint_every_seconds))
    trainer.add_callback(committer)
    return committer.checkpoint()


def _add_reporting(trainer: Any) -> None:
    trainer.add_callback(_Reporter(trainer))


class _Reporter(TrainerCallback):
    """Reports every step. The Trainer itself logs only every 500 by default."""

    def __init__(self, trainer: Any) -> None:
        self._loss: Any = 0
        self._learning_rate: Any = None
        training_step = trainer.training_step

        def training_step_with_loss(*arguments: Any, **options: Any) -> Any:
            loss = training_step(*arguments, **options)
            self._loss = self._loss + loss.detach()
            return loss

        trainer.training_step = training_step_with_loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # With `resume`, the true step is known only once that has restored it.
        if agent := session.connect():
            agent.note({"total_steps": state.max_steps})
            if not agent.has_resumed:
                agent.begin_at(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._loss, self._learning_rate = 0, objects["optimizer"].param_groups[0]["lr"]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rate = self._learning_rate
        report(step=state.global_step, epoch=state.epoch, loss=self._loss, learning_rate=rate)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if agent := session.current():
            agent.beat_if_training()

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        logs = {_NAMES.get(name, name): value for name, value in objects["logs"].items()}
        own = {k: v for k, v in logs.items() if k not in ("step", "loss", "learning_rate", "epoch")}
        if agent := session.current():
            agent.note(own)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if agent := session.current():
            agent.end_training()


class _TrainerState:
    """The Trainer's counters and callbacks, and what it was about to do after the step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._history = trainer, (0, "[]")

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        current, control = self._trainer.state, self._trainer.control
        if len(current.log_history) != self._history[0]:
            self._history = len(current.log_history), json.dumps(current.log_history, default=float)
        fields = {field.name: getattr(current, field.name) for field in dataclasses.fields(current)}
        return {
            "state": fields | {"log_history": self._history[1]},
            "callbacks": [callback.state()["attributes"] for callback in self._callbacks()],
            "loss": self._trainer._tr_loss,
            "lossCounters": {name: getattr(self._trainer, name) for name in _LOSS_COUNTERS},
            "due": {name: getattr(control, name) for name in _DUE},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._trainer.state.global_step = saved["state"]["global_step"]
        self._trainer._tr_loss.copy_(saved["loss"])
        vars(self._trainer).update(saved["lossCounters"])
        for callback, attributes in zip(self._callbacks(), saved["callbacks"], strict=False):
            vars(callback).update(attributes)


class _Batches:
    """Stands in for the training loader during one epoch."""

    def __init__(self, loader: Any, state: ScriptState) -> None:
        self._loader, self._state = loader, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._state.rest_of_epoch(self._loader)


class _Committer(TrainerCallback):
    """Commits after each step. The Trainer loads only its counters, from a folder made for it."""

    _state: ScriptState

    def __init__(self, trainer: Any, recovery: Recovery | None) -> None:
        self._trainer = trainer
        self._recovery = recovery
        self._saved = recovery.peek() if recovery else None

    def checkpoint(self) -> str | None:
        if self._saved is None:
            return None
        if "trainer" not in self._saved:
            raise BadInput("the saved state is not a Hugging Face Trainer's: use a new folder")
        counters = self._saved["trainer"]["state"]
        counters = counters | {"log_history": json.loads(counters["log_history"])}
        if self._has_ended(self._saved["trainer"]):
            # The Trainer would take one more step. `_TrainerState` puts the true one back.
            counters["global_step"] = 2**53
        self._folder = tempfile.TemporaryDirectory(prefix="lockstep-")
        Path(self._folder.name, "trainer_state.json").write_text(json.dumps(counters))
        self._trainer._load_from_checkpoint = lambda *_, **__: None
        if handler := self._trainer.accelerator.ddp_handler:
            # DDP need not broadcast weights that are about to be replaced.
            options = handler.to_kwargs() | {"init_sync": False}
            handler.to_kwargs = lambda: options
        return self._folder.name

    def _has_ended(self, saved: Mapping[str, Any]) -> bool:
        counters, limit = saved["state"], self._trainer.args.max_steps
        stopped_early = counters["global_step"] < counters["max_steps"]
        return 0 < limit <= counters["global_step"] or (
            bool(stopped_early and saved["due"]["should_training_stop"])
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        trainer, saved, self._saved = self._trainer, self._saved, None
        if saved and state.global_step == 0:
            raise BadInput(
                "pass on what resume returns: trainer.train(resume_from_checkpoint=resume(trainer))"
            )
        self._begin()
        if saved:
            self._folder.cleanup()
            self._finish_step(saved["trainer"])
        return trainer.control

    def _begin(self) -> None:
        trainer = self._trainer
        # Last, so that it commits what the other callbacks have changed.
        trainer.callback_handler.callbacks = sorted(
            trainer.callback_handler.callbacks, key=lambda callback: callback is self
        )
        tracked = {
            "model": items.Model(trainer.model_wrapped),
            "optimizer": items.item_for(trainer.optimizer),
            "scheduler": items.Item(trainer.lr_scheduler),
            "trainer": items.Item(_TrainerState(trainer)),
        }
        if scaler := trainer.accelerator.scaler:
            tracked["scaler"] = items.Item(scaler)
        refuse_if_sharded(tracked)
        self._state = ScriptState(tracked, self._recovery, step=trainer.state.global_step)
        trainer.args.ignore_data_skip = False
        trainer.get_resumed_dataloader = lambda loader, _: loader
        trainer._run_epoch = functools.partial(self._run_epoch, trainer._run_epoch)

    def _run_epoch(self, run_epoch: Any, **options: Any) -> None:
        """From the position of the state: the Trainer itself cannot count a stream's passes."""
        position, loader = self._state.position, options["train_dataloader"]
        if has_length(loader) and position.epoch != options["epoch"]:
            self._state.begin_epoch(options["epoch"])
        ours = {
            "epoch": position.epoch,
            "epochs_trained": position.epoch,
            "steps_trained_in_current_epoch": position.batch,
            "train_dataloader": _Batches(loader, self._state),
        }
        run_epoch(**options | ours)
        self._state.begin_epoch(position.epoch + 1)

    def _finish_step(self, saved: Mapping[str, Any]) -> None:
        """Does the logging, the evaluation and the save that were due after the last commit."""
        trainer, due = self._trainer, dict(saved["due"])
        vars(trainer.control).update(due | {"should_training_stop": self._has_ended(saved)})
        epoch = trainer.state.epoch

        def evaluate_and_save() -> None:
            loss, model = trainer._tr_loss, trainer.model_wrapped
            trainer._maybe_log_save_evaluate(loss, None, model, None, int(epoch), None, time.time())

        evaluate_and_save()
        if epoch == int(epoch) or due["should_training_stop"]:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            evaluate_and_save()
        if trainer.control.should_training_stop:
            trainer._run_epoch = lambda *_, **__: None

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._state.before_step(self._state.optimizers[0])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._state.commit()
        if control.should_evaluate or control.should_training_stop or state.epoch % 1 == 0:
            self._state.back_up_weights()  # a callback may swap them, or the best may be loaded

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._state.back_up_weights()
