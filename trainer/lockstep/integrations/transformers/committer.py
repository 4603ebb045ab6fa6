"""The callback that commits a Trainer's steps, and leads a restarted one back into its epoch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerCallback

from lockstep.errors import BadInput
from lockstep.integrations.hooks import replaced
from lockstep.integrations.transformers import internals, own_checkpoint
from lockstep.script import adapters, auto_resume, items, trainings, wrappers
from lockstep.script.epochs import Epochs
from lockstep.script.own_state import computed
from lockstep.script.position import START
from lockstep.script.reading import Reading
from lockstep.script.state import ScriptState
from lockstep.state import frozen
from lockstep.tracking import namespaces

_IDENTITY = (
    "output_dir",
    "seed",
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "weight_decay",
    "warmup_steps",
)


class _Batches:
    """Stands in for the training loader, in the Trainer's loop."""

    def __init__(self, loader: Any, batches: Callable[[Any], Iterator[Any]]) -> None:
        self.wrapped = loader
        self._batches = batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __len__(self) -> int:
        return len(self.wrapped)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.wrapped)


class Committer(TrainerCallback):
    """It is the last callback, so that it commits what the others have changed."""

    _state: ScriptState
    _epochs: Epochs

    def __init__(
        self, trainer: Any, checkpoint_every_seconds: float, package: str, *, is_automatic: bool
    ) -> None:
        self._trainer = trainer
        self._interval = checkpoint_every_seconds
        self._package = package
        self._is_automatic = is_automatic
        self._turn: trainings.Turn | None = None
        self._asked_for: Any = None
        """The checkpoint that the script resumes from, at the start of its run."""
        self._until_first_epoch = contextlib.ExitStack()
        self._until_skip = contextlib.ExitStack()
        self._until_end = contextlib.ExitStack()

    @classmethod
    def of(cls, trainer: Any) -> "Committer | None":
        return next((one for one in trainer.callback_handler.callbacks if type(one) is cls), None)

    def attach(self) -> None:
        self._trainer.add_callback(self)

    def detach(self) -> None:
        self._trainer.remove_callback(self)

    def _begin(self) -> trainings.Turn:
        turn = trainings.begin(self._interval, self._package, is_automatic=self._is_automatic)
        if (saved := turn.peek()) and "trainer" not in saved:
            raise BadInput("the saved state is not a Hugging Face Trainer's: use a new folder")
        return turn

    def train(self, train: Callable[..., Any], options: dict[str, Any]) -> Any:
        """Calls the Trainer's `train`. A restored state comes before the script's checkpoint."""
        with auto_resume.training(is_automatic=self._is_automatic), self._until_end as stack:
            stack.callback(self._until_skip.close)
            turn = self._turn = self._begin()
            self._asked_for = options.get("resume_from_checkpoint")
            if self._asked_for or turn.resumed_from:
                frozen.note_as_built(self._trainer.model)
            if turn.peek():
                wrappers.awaits_restore = True
                self._asked_for = None
                again = own_checkpoint.again(self._trainer, turn.resumed_from)
                options = options | {"resume_from_checkpoint": stack.enter_context(again)}
            return train(self._trainer, **options)

    # The start.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is self)
        turn, self._turn = self._turn or self._begin(), None
        turn.resumed_from = turn.resumed_from or own_checkpoint.describe(trainer, self._asked_for)
        model, optimizer = adapters.items_for([trainer.model_wrapped, trainer.optimizer])
        tracked = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": items.Item(trainer.lr_scheduler),
            "trainer": items.Item(internals.TrainerState(trainer)),
        }
        if getattr(args, "sync_ref_model", False) and getattr(trainer, "ref_model", None):
            (reference,) = adapters.items_for([trainer.ref_model])  # of TRL
            if reference.is_opaque or getattr(reference, "sharded", None):
                tracked["reference"] = reference  # too large for a rank's own state
        if scaler := trainer.accelerator.scaler:
            tracked["scaler"] = items.Item(scaler)
        self._first_epoch, self._skipped = internals.first_position()
        self._state = ScriptState(tracked, turn, has_loop=False)
        self._state.position.epoch = self._first_epoch
        self._epochs = Epochs(self._state)
        self._last_step: dict[str, Any] = {"was the last": False}
        self._state.begin(
            roots={"step": self._last_step, "trainer": trainer, "loader": handler.train_dataloader},
            more=[
                namespaces.of_some("trainer", vars(trainer), internals.is_tracked),
                computed(
                    "trainer loop", lambda: internals.read_loss(trainer), internals.write_loss
                ),
                self._epochs.namespace,
            ],
            step=state.global_step,
            identity={name: getattr(args, name, None) for name in _IDENTITY}
            | {"model": getattr(trainer.model, "name_or_path", None)},
        )
        self._enter_loop()
        return trainer.control

    def _enter_loop(self) -> None:
        trainer, position = self._trainer, self._state.position
        internals.wrap_loader(lambda loader: _Batches(loader, self._batches))
        skipped = self._skipped_in(position.epoch) + position.batch
        if position.stopped_at != START or self._state.stored_position:
            self._until_first_epoch.enter_context(replaced(trainer.args, "eval_on_start", False))
        if (position.epoch, position.batch) != (self._first_epoch, 0):
            internals.begin_at(position.epoch, skipped)
            self._until_end.enter_context(internals.keeping_generators(trainer))
        if skipped:
            self._until_skip.enter_context(internals.skipping(trainer, self._skip))

    def _skipped_in(self, epoch: int) -> int:
        """By the Trainer itself, after the checkpoint that the script has resumed from."""
        return self._skipped if epoch == self._first_epoch else 0

    def on_epoch_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._until_first_epoch.close()
        if self._state.position.batch and self._epochs.reading is None:
            self._until_skip.enter_context(replaced(args, "ignore_data_skip", False))

    # An epoch.

    def _open(self, loader: Any) -> None:
        state, epoch = self._state, internals.epoch()
        if state.position.epoch != epoch:
            self._epochs.begin_epoch(epoch)
        if self._epochs.reading is None:
            reading = Reading(loader, epoch, state.owner)
            self._epochs.open(reading, state.places.here(), can_mark=True, needs_batch=False)

    def _batches(self, loader: Any) -> Iterator[Any]:
        self._open(loader)
        return self._epochs.batches(can_mark=True)

    def _skip(self, given: _Batches, _: int) -> _Batches:
        """For an epoch that begins in its middle."""
        self._until_skip.close()
        trainer, position, loader = self._trainer, self._state.position, given.wrapped
        if skipped := self._skipped_in(position.epoch):
            loader = internals.skip_batches(trainer, loader, skipped)
        if not position.batch:
            return _Batches(loader, self._batches)
        self._open(loader)
        skipped += position.batch  # which another number of ranks may have changed
        internals.count_as_skipped(skipped)
        is_over = self._finish_step()
        left = 0 if is_over else max(internals.batches_in_epoch() - skipped, 0)
        return _Batches(loader, lambda one: itertools.islice(self._batches(one), left))

    def _finish_step(self) -> bool:
        """Does the logging, the evaluation and the save that were due after the last commit.

        Returns whether the epoch is to end there.
        """
        trainer, state = self._trainer, self._trainer.state
        if self._last_step["was the last"] or state.global_step >= state.max_steps:
            # The run may have been given more steps.
            trainer.control.should_training_stop = state.global_step >= state.max_steps
        internals.log_save_evaluate(trainer, self._last_step)
        self._epochs.note_commit(is_followed=True)
        return bool(trainer.control.should_training_stop or trainer.control.should_epoch_stop)

    # A step.

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._state.before_step(self._state.optimizers[0].target)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_step["was the last"] = state.global_step >= state.max_steps
        if control.should_log or state.epoch % 1 == 0:
            self._last_step.update(internals.of_last_step())
        self._state.commit(self._state.places.here())
        self._epochs.note_commit(is_followed=True)
        if self._last_step["was the last"]:
            self._state.check_after_loop()
        if control.should_evaluate or control.should_training_stop or state.epoch % 1 == 0:
            self._state.back_up_weights()  # a callback may swap them, or the best may be loaded

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._state.check_after_loop()
        self._state.back_up_weights()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._until_first_epoch.close()
        self._until_skip.close()
        self._until_end.close()
