"""The callback that commits a Trainer's steps, and leads a restarted one back into its epoch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.errors import BadInput
from lockstep.integrations.hooks import replaced
from lockstep.integrations.lightning import callbacks, internals, own_checkpoint
from lockstep.integrations.lightning.internals import Progress, StateDicts
from lockstep.script import adapters, auto_resume, items, trainings, wrappers
from lockstep.script.epochs import Epochs, open_early
from lockstep.script.own_state import computed
from lockstep.script.position import START
from lockstep.script.reading import END, Reading
from lockstep.script.state import ScriptState
from lockstep.tracking import reach

_SEVERAL_LOADERS = "Lockstep follows one training loader: combine the data sets"


class _Loader:
    """Stands in for the training loader, and goes on in the middle of its epoch."""

    def __init__(self, loader: Any, committer: "Committer") -> None:
        self.wrapped = loader
        self._committer = committer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("wrapped"), name)

    def __len__(self) -> int:
        return len(self.wrapped)

    def __iter__(self) -> Iterator[Any]:
        """A hook may read `trainer.train_dataloader` too, which is no epoch."""
        is_epoch = self._committer.is_active and internals.is_called_by_loop()
        return self._committer.batches(self.wrapped) if is_epoch else iter(self.wrapped)


class _StatefulLoader(_Loader):
    """Lightning keeps the state of such a loader in its own checkpoints."""

    def state_dict(self) -> Any:
        return self.wrapped.state_dict()

    def load_state_dict(self, saved: Any) -> None:
        if not self._committer.is_restart:
            self.wrapped.load_state_dict(saved)


def _models_of_callbacks(trainer: Any) -> list[torch.nn.Module]:
    """Such as a moving average of the weights."""
    values = (value for callback in trainer.callbacks for value in vars(callback).values())
    modules = [one for one in values if isinstance(one, torch.nn.Module)]
    return [m for m in modules if m is not trainer.lightning_module and list(m.parameters())]


class First:
    """The committer's part that has to come before all other callbacks."""

    def __init__(self, committer: "Committer") -> None:
        self._committer = committer

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._committer.begin_fit()

    def on_validation_start(self, *_: Any) -> None:
        """The others may swap the weights outside of a step."""
        if state := self._committer.state:
            state.back_up_weights()

    def on_train_epoch_end(self, *_: Any) -> None:
        if state := self._committer.state:
            state.check_after_loop()
            state.back_up_weights()

    on_train_end = on_validation_start


class Committer:
    """Commits after each batch in which an optimizer has stepped, in each of the Trainer's fits."""

    _epochs: Epochs

    def __init__(
        self, trainer: Any, checkpoint_every_seconds: float, package: str, *, is_automatic: bool
    ) -> None:
        self._trainer = trainer
        self._interval = checkpoint_every_seconds
        self._package = package
        self._is_automatic = is_automatic
        self._has_stepped = False
        self._fetched_ahead: list[Any] = []
        self._early: Reading | None = None
        self._turn: trainings.Turn | None = None
        self._until_start = contextlib.ExitStack()
        self._until_end = contextlib.ExitStack()
        self._module_has_hook = False
        self.state: ScriptState | None = None
        self.is_active = False
        """Whether it follows the fit that is under way."""
        self.is_restart = False

    @classmethod
    def of(cls, trainer: Any) -> "Committer | None":
        return next((one for one in trainer.callbacks if isinstance(one, cls)), None)

    @classmethod
    def attach(cls, trainer: Any, *arguments: Any, **options: Any) -> "Committer":
        committer: Committer = callbacks.with_base(cls, trainer)(trainer, *arguments, **options)
        first = callbacks.with_base(First, trainer)(committer)
        trainer.callbacks = [first, *trainer.callbacks, committer]
        return committer

    def detach(self) -> None:
        self._end_fit()
        trainer = self._trainer
        trainer.callbacks = [
            one for one in trainer.callbacks if not isinstance(one, First | Committer)
        ]

    # The start and the end of a fit.

    def begin_fit(self) -> None:
        self._end_fit()
        trainer, process = self._trainer, self._trainer.strategy.process_dataloader
        self.state = None
        self._turn = trainings.begin(self._interval, self._package, is_automatic=self._is_automatic)
        self.is_active = True
        self.is_restart = self._turn.peek() is not None
        if self.is_restart:
            wrappers.awaits_restore = True
            callbacks.allow_saving_config_again(trainer)

        def process_resumably(loader: Any) -> Any:
            loader = process(loader)
            is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
            kind = _StatefulLoader if is_stateful else _Loader
            return kind(loader, self) if trainer.training else loader

        self._until_start.enter_context(own_checkpoint.loading(trainer, self._turn))
        self._until_end.enter_context(
            replaced(trainer.strategy, "process_dataloader", process_resumably)
        )
        self._until_end.enter_context(internals.after_each_batch(trainer, self._commit))

    def _end_fit(self) -> None:
        self.is_active = wrappers.awaits_restore = False
        self._until_start.close()
        self._until_end.close()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._end_fit()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        assert self._turn
        self._until_start.close()
        loader, *others = internals.training_loaders(trainer)
        if others and self._is_automatic and not self.is_restart:
            auto_resume.decline(_SEVERAL_LOADERS)
            self._end_fit()
            return
        if others:
            raise BadInput(_SEVERAL_LOADERS)
        self._commit_last(trainer, module)
        self._progress = progress = Progress(trainer)
        models = trainer.strategy.model, *_models_of_callbacks(trainer)
        tracked = adapters.named([*models, *trainer.optimizers])
        tracked["trainer"] = items.Item(StateDicts(trainer, progress))
        self.state = state = ScriptState(tracked, self._turn, has_loop=False)
        self._epochs = Epochs(state)
        writing = trainer.loggers if trainer.is_global_zero else []
        state.begin(
            roots={
                "trainer": trainer,
                "callbacks": tuple(trainer.callbacks),
                "schedulers": trainer.lr_scheduler_configs,
                "loader": loader.wrapped,
                "loggers": list(map(internals.experiment_of, writing)),
            },
            more=[
                *internals.attributes_of(trainer),
                computed("trainer progress", progress.read, progress.write),
                self._epochs.namespace,
            ],
            log_folders=[one.log_dir for one in writing if one.log_dir],
            step=trainer.global_step,
            identity={**module.hparams, "folder": str(trainer.default_root_dir)},
        )
        self._step = trainer.global_step
        if state.position.stopped_at != START or state.stored_position:
            internals.go_on_within_epoch(trainer, progress, self._reopen, self._note_commit)

    def _commit_last(self, trainer: Any, module: Any) -> None:
        """After the hooks that may change the state, but before a checkpoint's collectives."""

        def order(callback: Any) -> tuple[bool, bool]:
            return reach.is_a(callback, "Checkpoint"), callback is self

        trainer.callbacks = sorted(trainer.callbacks, key=order)
        self._module_has_hook = not module.on_train_batch_end.__module__.endswith("core.hooks")

    # An epoch.

    def _open(self, loader: Any, *, is_restart: bool = False) -> Reading:
        state, epoch = self.state, self._trainer.current_epoch
        assert state
        if state.position.epoch != epoch:
            self._epochs.begin_epoch(epoch)
        if not is_restart:
            self._progress.note_first_batch()
        early, self._early = self._early, None
        reading = early if early and early.loader is loader else Reading(loader, epoch, state.owner)
        self._epochs.open(reading, state.places.here(), can_mark=True, needs_batch=is_restart)
        return reading

    def _reopen(self) -> None:
        """The epoch that was under way."""
        reading = self._open(internals.training_loaders(self._trainer)[0].wrapped, is_restart=True)
        self._fetched_ahead = [reading.last_batch] * self._progress.move_to(reading.taken)
        reading.last_batch = None

    def batches(self, loader: Any) -> Iterator[Any]:
        """Lightning opens its first epoch before training starts, and hooks may draw in between."""
        self._early = None
        if self.state is None and (turn := self._turn):
            self._early = open_early(turn, loader, self._trainer.current_epoch)
        return self._rest_of_epoch(loader, self._early)

    def _rest_of_epoch(self, loader: Any, early: Reading | None) -> Iterator[Any]:
        while self.state is None:
            if early is None or (batch := early.fetch(is_tracked=True)) is END:
                return
            yield batch
        if self._epochs.reading is None or self.state.position.epoch != self._trainer.current_epoch:
            self._open(loader)
        while self._fetched_ahead:
            yield self._fetched_ahead.pop()
        yield from self._epochs.batches(can_mark=True)

    # A step.

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._has_stepped = True
        if self.state:
            self.state.before_step(optimizer)

    def on_train_batch_end(self, *_: Any) -> None:
        if not self._module_has_hook:
            self._commit()

    def _commit(self) -> None:
        if self._has_stepped and self.state:
            self._has_stepped = False
            _ = self._trainer.callback_metrics  # which brings them up to date
            steps, self._step = self._trainer.global_step - self._step, self._trainer.global_step
            self.state.commit(self.state.places.here(), steps)
            self._note_commit()

    def _note_commit(self) -> None:
        self._epochs.note_commit(is_followed=True)
