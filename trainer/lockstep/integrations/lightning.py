"""For PyTorch Lightning: `trainer.fit(model, loader, ckpt_path=resume(trainer))`."""

import functools
import importlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lockstep.errors import BadInput
from lockstep.integrations.lightning_state import Progress, StateDicts, attributes_of
from lockstep.reporting.client import report
from lockstep.script import items, session, trainings
from lockstep.script.epochs import Epochs, open_early
from lockstep.script.own_state import computed
from lockstep.script.reading import END, Reading
from lockstep.script.state import ScriptState, refuse_if_sharded

__all__ = ["resume"]

_NAMES = {
    "train_loss": "loss",
    "train_acc": "accuracy",
    "train_accuracy": "accuracy",
    "val_acc": "validation_accuracy",
    "valid_loss": "validation_loss",
}


def resume(trainer: Any, *, checkpoint_every_seconds: float = 300) -> str | None:
    """Commits each of the Trainer's steps, and restores the last one when training starts.

    It returns None, since Lightning's own resuming neither finds its place in an epoch's data
    nor runs the validation that was due.
    """
    if not any(isinstance(one, _Committer) for one in trainer.callbacks):
        package = trainings.calling_package()
        committer = _as_callback(_Committer, trainer)(trainer, checkpoint_every_seconds, package)
        trainer.callbacks.append(committer)
    return None


def _add_reporting(trainer: Any) -> None:
    trainer.callbacks.append(_as_callback(_Reporter, trainer)())


def _as_callback(hooks: type, trainer: Any) -> Any:
    """`lightning` and `pytorch_lightning` each accept only their own base class."""
    base = next(
        kind for kind in type(trainer).__mro__ if kind.__module__.endswith("trainer.trainer")
    )
    package = importlib.import_module(base.__module__.removesuffix(".trainer.trainer"))
    return type(
        f"Lockstep{hooks.__name__[1:]}", (hooks, package.Callback), {"__module__": __name__}
    )


def _logged(metrics: Mapping[str, Any]) -> dict[str, Any]:
    plain = ((name.replace("/", "_"), value) for name, value in metrics.items() if name != "step")
    return {_NAMES.get(name, name): value for name, value in plain}


class _Reporter:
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


class _Loader:
    """Stands in for the training loader, and goes on in the middle of its epoch."""

    def __init__(self, loader: Any, committer: "_Committer") -> None:
        self._loader = loader
        self._committer = committer

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict", "_loader"):
            # The state is each rank's own, so Lightning must not load it.
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._committer.batches(self._loader)


def _models_of_callbacks(trainer: Any) -> list[torch.nn.Module]:
    """Such as a moving average of the weights."""
    values = (value for callback in trainer.callbacks for value in vars(callback).values())
    modules = [one for one in values if isinstance(one, torch.nn.Module)]
    return [m for m in modules if m is not trainer.lightning_module and list(m.parameters())]


class _BackUp:
    """The first callback, since the others may swap the weights outside of a step."""

    def __init__(self, committer: "_Committer") -> None:
        self._committer = committer

    def on_validation_start(self, *_: Any) -> None:
        if state := self._committer.state:
            state.back_up_weights()

    on_train_epoch_end = on_train_end = on_validation_start


class _Committer:
    """Commits after each batch in which an optimizer has stepped, in each of the Trainer's fits."""

    _epochs: Epochs

    def __init__(self, trainer: Any, checkpoint_every_seconds: float, package: str) -> None:
        self._trainer = trainer
        self._interval = checkpoint_every_seconds
        self._package = package
        self._is_installed = False
        self._has_stepped = False
        self._fetched_ahead: list[Any] = []
        self._early: Reading | None = None
        self._turn: trainings.Turn | None = None
        self.state: ScriptState | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self.state = None
        self._turn = trainings.begin(self._interval, self._package)
        self._saved = self._turn.peek()
        if self._saved:
            # DDP need not broadcast weights that are about to be replaced.
            getattr(trainer.strategy, "_ddp_kwargs", {}).update(init_sync=False)
        if not self._is_installed:
            self._is_installed = True
            self._install(trainer)

    def _install(self, trainer: Any) -> None:
        process = trainer.strategy.process_dataloader
        end_batch = trainer._logger_connector.on_batch_end

        @functools.wraps(process)
        def process_resumably(loader: Any) -> Any:
            return _Loader(process(loader), self) if trainer.training else process(loader)

        def commit_and_end_batch() -> None:
            self._commit()
            end_batch()

        trainer.strategy.process_dataloader = process_resumably
        trainer._logger_connector.on_batch_end = commit_and_end_batch
        trainer.callbacks = [_as_callback(_BackUp, trainer)(self), *trainer.callbacks]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        assert self._turn
        if self._saved:
            getattr(trainer.strategy, "_ddp_kwargs", {}).pop("init_sync", None)
        if len(trainer.fit_loop._combined_loader.flattened) > 1:
            raise BadInput("lockstep's resume takes one training loader: combine the data sets")
        self._commit_last(trainer, module)
        self._progress = progress = Progress(trainer)
        models = trainer.strategy.model, *_models_of_callbacks(trainer)
        tracked = items.named([*models, *trainer.optimizers])
        tracked["trainer"] = items.Item(StateDicts(trainer, progress))
        refuse_if_sharded(tracked)
        self.state = state = ScriptState(tracked, self._turn, has_loop=False)
        self._epochs = Epochs(state)
        writing = trainer.loggers if trainer.is_global_zero else []
        loggers = [vars(one).get("_experiment") for one in writing]
        state.begin(
            roots={
                "trainer": trainer,
                "callbacks": tuple(trainer.callbacks),
                "schedulers": trainer.lr_scheduler_configs,
                "loader": trainer.fit_loop._combined_loader.flattened[0]._loader,
                "loggers": loggers,
            },
            more=[
                *attributes_of(trainer),
                computed("trainer progress", progress.read, progress.write),
                self._epochs.namespace,
            ],
            log_folders=[one.log_dir for one in writing if one.log_dir],
            step=trainer.global_step,
        )
        self._step = trainer.global_step
        if state.restart or state.stored_position:
            self._go_on_within_epoch(trainer, state)

    def _commit_last(self, trainer: Any, module: Any) -> None:
        """After the hooks that may change the state, but before a checkpoint's collectives."""

        def order(callback: Any) -> tuple[bool, bool]:
            is_checkpoint = any(kind.__name__ == "Checkpoint" for kind in type(callback).__mro__)
            return is_checkpoint, callback is self

        trainer.callbacks = sorted(trainer.callbacks, key=order)
        self._module_has_hook = not module.on_train_batch_end.__module__.endswith("core.hooks")

    def _go_on_within_epoch(self, trainer: Any, state: ScriptState) -> None:
        """Lightning is led into the epoch that was under way, even if that was its last."""
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        limits = loop.max_steps, trainer.should_stop
        loop.max_steps, trainer.should_stop = -1, False

        def go_on(fetcher: Any) -> None:
            """In place of the start of this one epoch: the rest of the step that was committed."""
            del loop.on_run_start
            loop.max_steps, trainer.should_stop = limits
            self._progress.load_trackers()  # which the epoch's start has reset
            reading = self._open(fit_loop._combined_loader.flattened[0]._loader, is_restart=True)
            batches = loop.batch_progress.current
            moved = reading.taken - batches.ready
            if fetcher.length is None:  # Lightning fetches one batch ahead of such a loader
                self._fetched_ahead = [reading.last_batch] * moved
            else:  # by a resize
                vars(batches).update({name: count + moved for name, count in vars(batches).items()})
            reading.last_batch = None
            iter(fetcher)
            fetcher.fetched += batches.ready
            fetcher._start_profiler = loop._on_before_fetch
            fetcher._stop_profiler = loop._on_after_fetch
            if batches.ready:
                trainer._logger_connector._first_loop_iter = False  # or it would reset the metrics
            if batches.completed < batches.ready:
                loop.batch_progress.increment_completed()
                loop.on_advance_end(fetcher)
                self._epochs.note_commit(is_followed=True)

        loop.on_run_start = go_on

    def _open(self, loader: Any, *, is_restart: bool = False) -> Reading:
        state, epoch = self.state, self._trainer.current_epoch
        assert state
        if state.position.epoch != epoch:
            self._epochs.begin_epoch(epoch)
        early, self._early = self._early, None
        reading = early if early and early.loader is loader else Reading(loader, epoch, state.owner)
        self._epochs.open(reading, state.places.here(), can_mark=True, needs_batch=is_restart)
        return reading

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

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._has_stepped = True
        if self.state:
            self.state.before_step(optimizer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not self._module_has_hook:
            self._commit()

    def _commit(self) -> None:
        if self._has_stepped and self.state:
            self._has_stepped = False
            _ = self._trainer.callback_metrics  # which brings them up to date
            steps, self._step = self._trainer.global_step - self._step, self._trainer.global_step
            self.state.commit(self.state.places.here(), steps)
            self._epochs.note_commit(is_followed=True)
