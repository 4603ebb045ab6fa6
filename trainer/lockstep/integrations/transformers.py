"""For the Hugging Face Trainer: `trainer.train(resume_from_checkpoint=resume(trainer))`."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from lockstep.errors import BadInput
from lockstep.reporting.client import report
from lockstep.script import items, session, trainings
from lockstep.script.epochs import Epochs
from lockstep.script.items import POSITION
from lockstep.script.reading import Reading
from lockstep.script.state import ScriptState, refuse_if_sharded
from lockstep.tracking import namespaces

__all__ = ["resume"]

_NAMES = {"eval_loss": "validation_loss", "eval_accuracy": "validation_accuracy"}
_OF_JOB = "max_steps", "num_train_epochs", "is_world_process_zero", "is_local_process_zero"


def resume(trainer: Any, *, checkpoint_every_seconds: float = 300) -> str | None:
    """Commits each step of the Trainer's trainings, and restores the last one when they start.

    It returns None, since the Trainer's own checkpoints have no state of a rank's own.
    """
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise BadInput(
            "lockstep's resume needs the whole model on every rank, which DeepSpeed and FSDP shard:"
            " remove the call, and use the Trainer's own checkpoints"
        )
    if not (hasattr(trainer, "_run_epoch") and hasattr(trainer, "get_resumed_dataloader")):
        raise BadInput("lockstep's resume needs a newer transformers: install version 5.27")
    if not any(isinstance(one, _Committer) for one in trainer.callback_handler.callbacks):
        package = trainings.calling_package()
        trainer.add_callback(_Committer(trainer, checkpoint_every_seconds, package))
    return None


def _is_tracked(name: str, _: Any) -> bool:
    return name not in ("_eval_dataloaders", "get_resumed_dataloader", "_load_rng_state")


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
        metrics = {"epoch": state.epoch, "loss": self._loss, "learning_rate": self._learning_rate}
        report(state.global_step, total_steps=state.max_steps, **metrics)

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
    """Its attributes are tracked like any others. Only checkpoints of format 2 have them here."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not saved:
            return
        trainer, counters = self._trainer, saved["state"]
        of_job = {name: getattr(trainer.state, name) for name in _OF_JOB}
        history = json.loads(counters["log_history"])
        vars(trainer.state).update(counters, log_history=history, **of_job)
        vars(trainer.control).update(saved["due"])
        # It may have more steps now.
        trainer.control.should_training_stop &= counters["global_step"] < counters["max_steps"]
        vars(trainer).update(saved["lossCounters"])
        trainer._tr_loss.copy_(saved["loss"])
        callbacks = trainer.callback_handler.callbacks
        exportable = (one for one in callbacks if isinstance(one, ExportableState))
        for callback, attributes in zip(exportable, saved["callbacks"], strict=False):
            vars(callback).update(attributes)


class _Batches:
    """Stands in for the training loader during one epoch."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._batches = batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class _Committer(TrainerCallback):
    """Commits after each step. It takes the place of two of the Trainer's private methods."""

    _state: ScriptState
    _epochs: Epochs

    def __init__(self, trainer: Any, checkpoint_every_seconds: float, package: str) -> None:
        self._trainer = trainer
        self._interval = checkpoint_every_seconds
        self._package = package
        self._init_state = trainer._init_training_state
        self._run_epoch = trainer._run_epoch
        trainer._init_training_state = self._begin_training
        trainer._run_epoch = self._run_rest_of_epoch

    def _begin_training(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """Returns the epoch to begin with, and how many of its batches the Trainer is to skip."""
        trainer, start = self._trainer, self._init_state(*arguments, **options)
        self._turn = trainings.begin(self._interval, self._package)
        self._evaluates_on_start = trainer.args.eval_on_start
        if (saved := self._turn.peek()) is None:
            return start[0], start[1]
        if "trainer" not in saved:
            raise BadInput("the saved state is not a Hugging Face Trainer's: use a new folder")
        if handler := trainer.accelerator.ddp_handler:
            # DDP need not broadcast weights that are about to be replaced.
            given = handler.to_kwargs() | {"init_sync": False}
            handler.to_kwargs = lambda: given
        return saved[POSITION]["epoch"], 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        trainer = self._trainer
        # Last, so that it commits what the other callbacks have changed.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is self)
        tracked = {
            "model": items.Model(trainer.model_wrapped),
            "optimizer": items.item_for(trainer.optimizer),
            "scheduler": items.Item(trainer.lr_scheduler),
            "trainer": items.Item(_TrainerState(trainer)),
        }
        if scaler := trainer.accelerator.scaler:
            tracked["scaler"] = items.Item(scaler)
        refuse_if_sharded(tracked)
        self._state = ScriptState(tracked, self._turn, has_loop=False)
        self._epochs = Epochs(self._state)
        self._last_step: dict[str, Any] = {"was the last": False}
        self._state.begin(
            roots={"step": self._last_step, "trainer": trainer, "loader": handler.train_dataloader},
            more=[
                namespaces.of_some("trainer", vars(trainer), _is_tracked),
                self._epochs.namespace,
            ],
            step=state.global_step,
        )
        self._is_restored = bool(self._state.restart or self._state.stored_position)
        if self._is_restored:
            args.eval_on_start = False  # until the first epoch begins
        return trainer.control

    def _run_rest_of_epoch(self, **options: Any) -> None:
        trainer, state, epochs = self._trainer, self._state, self._epochs
        loader, epoch = options["train_dataloader"], options["epoch"]
        trainer.args.eval_on_start = self._evaluates_on_start
        if state.position.epoch != epoch:
            epochs.begin_epoch(epoch)

        def open_epoch() -> None:
            reading = Reading(loader, epoch, state.owner)
            epochs.open(reading, state.places.here(), can_mark=True, needs_batch=False)

        def batches() -> Iterator[Any]:
            if epochs.reading is None:
                open_epoch()
            return epochs.batches(can_mark=True)

        options["train_dataloader"] = _Batches(loader, batches)
        with contextlib.ExitStack() as undo:
            if self._is_restored:
                self._is_restored = False
                open_epoch()
                options |= self._finish_step(options, undo)
            self._run_epoch(**options)
        epochs.begin_epoch(epoch + 1)

    def _finish_step(self, options: dict[str, Any], undo: contextlib.ExitStack) -> dict[str, Any]:
        """Does the logging, the evaluation and the save that were due after the last commit.

        Returns the options with which the Trainer goes on in the middle of its epoch.
        """
        trainer, taken = self._trainer, self._state.position.batch
        state, control = trainer.state, trainer.control
        if self._last_step["was the last"] or state.global_step >= state.max_steps:
            # The run may have been given more steps.
            control.should_training_stop = state.global_step >= state.max_steps
        if taken:
            ignored, started = options["ignore_keys_for_eval"], options["start_time"]
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss,
                None,
                options["model"],
                options["trial"],
                options["epoch"],
                ignored,
                started,
                learning_rate=self._last_step.get("learning rate"),
            )
            self._epochs.note_commit(is_followed=True)
        # The batches are skipped already, and the generators are restored.
        trainer.get_resumed_dataloader = lambda loader, _: loader
        trainer._load_rng_state = lambda _: None
        undo.callback(delattr, trainer, "get_resumed_dataloader")
        undo.callback(delattr, trainer, "_load_rng_state")
        undo.callback(setattr, trainer.args, "ignore_data_skip", trainer.args.ignore_data_skip)
        trainer.args.ignore_data_skip = False
        control = trainer.control
        is_over = control.should_training_stop or control.should_epoch_stop
        is_over |= taken >= options["steps_in_epoch"]
        return {
            "resume_from_checkpoint": "lockstep",
            "epochs_trained": options["epoch"],
            "steps_trained_in_current_epoch": taken,
            "num_update_steps_per_epoch": 0 if is_over else options["num_update_steps_per_epoch"],
        }

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._state.before_step(self._state.optimizers[0].target)
        self._last_step["learning rate"] = self._state.learning_rate().get("learning_rate")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_step["was the last"] = state.global_step >= state.max_steps
        self._state.commit(self._state.places.here())
        self._epochs.note_commit(is_followed=True)
        if control.should_evaluate or control.should_training_stop or state.epoch % 1 == 0:
            self._state.back_up_weights()  # a callback may swap them, or the best may be loaded

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._state.back_up_weights()
