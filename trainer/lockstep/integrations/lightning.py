"""For PyTorch Lightning: `trainer.fit(model, loader, ckpt_path=resume(trainer))`."""

import copy
import functools
import importlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.reporting.client import report
from lockstep.script import items, session
from lockstep.script.state import ScriptState, join_round, refuse_if_sharded

__all__ = ["resume"]

_PACKAGES = "lightning", "pytorch_lightning"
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
    callback = _as_callback(_Committer, trainer)(trainer, checkpoint_every_seconds)
    trainer.callbacks.append(callback)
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

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if agent := session.connect():
            if not agent.has_resumed:
                agent.begin_at(trainer.global_step)
            # `estimated_stepping_batches` knows nothing of a module that steps by itself.
            steps = trainer.estimated_stepping_batches if module.automatic_optimization else -1
            total = steps if 0 < steps < math.inf else trainer.max_steps
            agent.note({"total_steps": total if total > 0 else None})

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._rate = next((one.param_groups[0].get("lr") for one in trainer.optimizers), None)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning has divided it among the batches of a step.
        passes = trainer.accumulate_grad_batches
        own = {"loss": loss * passes} if isinstance(loss, torch.Tensor) else {}
        own |= {"learning_rate": self._rate, "epoch": trainer.current_epoch}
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
        self._loader, self._committer = loader, committer

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict", "_loader"):
            # The state is each rank's own, so Lightning must not load it.
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._committer.batches(self._loader)


class _TrainerState:
    """The progress of the Trainer's loops, and the state of its callbacks and its data module."""

    def __init__(self, trainer: Any, with_default_folder: list[Any]) -> None:
        self._trainer, self._with_default_folder = trainer, with_default_folder

    def _stateful(self) -> dict[str, Any]:
        trainer = self._trainer
        found = {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        found |= {f"scheduler_{n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
        found |= {callback.state_key: callback for callback in trainer.callbacks}
        return {name: one for name, one in found.items() if one is not None}

    def _trackers(self) -> dict[str, Any]:
        loop = self._trainer.fit_loop.epoch_loop
        return {
            "batches": loop.batch_progress,
            "schedulers": loop.scheduler_progress,
            "automatic": loop.automatic_optimization.optim_progress,
            "manual": loop.manual_optimization.optim_step_progress,
        }

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        states = {name: one.state_dict() for name, one in self._stateful().items()}
        return {
            "objects": {name: state for name, state in states.items() if state},
            "trackers": {name: _fields(one) for name, one in self._trackers().items()},
            "epoch": trainer.current_epoch,
            "loggedStep": trainer.fit_loop.epoch_loop._batches_that_stepped,
            "metrics": dict(trainer.callback_metrics),
            "shouldStop": trainer.should_stop,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        for callback in self._with_default_folder:
            # A restart gives the logger a new version, in whose folder no best score would count.
            state = saved["objects"].get(callback.state_key, {})
            callback.dirpath = state.get("dirpath", callback.dirpath)
        for name, one in self._stateful().items():
            if name in saved["objects"]:
                one.load_state_dict(saved["objects"][name])
        for counters in (
            trainer.fit_loop.epoch_progress.total,
            trainer.fit_loop.epoch_progress.current,
        ):
            vars(counters).update(dict.fromkeys(vars(counters), saved["epoch"]))
        trainer.callback_metrics.update(saved["metrics"])
        loop._batches_that_stepped = saved["loggedStep"]
        self._load_trackers(saved)

        def go_on(fetcher: Any) -> None:
            """In place of the start of this one epoch: the rest of the step that was committed."""
            del loop.on_run_start
            self._load_trackers(saved)  # which the epoch's start has reset
            loop.on_run_start(fetcher)
            loop.batch_progress.increment_completed()
            trainer.should_stop = saved["shouldStop"]
            loop.on_advance_end(fetcher)

        loop.on_run_start = go_on

    def _load_trackers(self, saved: Mapping[str, Any]) -> None:
        for name, tracker in self._trackers().items():
            tracker.load_state_dict(copy.deepcopy(saved["trackers"][name]))


def _fields(tracker: Any) -> Any:
    """As `dataclasses.asdict`, which takes ten times as long."""
    if not hasattr(tracker, "__dataclass_fields__"):
        return tracker
    return {name: _fields(value) for name, value in vars(tracker).items()}


def _models_of_callbacks(trainer: Any) -> list[torch.nn.Module]:
    """Such as a moving average of the weights."""
    values = (value for callback in trainer.callbacks for value in vars(callback).values())
    modules = [one for one in values if isinstance(one, torch.nn.Module)]
    return [m for m in modules if m is not trainer.lightning_module and list(m.parameters())]


def _warn_of_checkpoint_hooks(owners: list[Any]) -> None:
    for owner in owners:
        if owner.on_load_checkpoint.__module__.partition(".")[0] not in _PACKAGES:
            warn(
                f"a recovery does not call {type(owner).__name__}.on_load_checkpoint: keep that"
                " state in a buffer, in get_extra_state, or in a callback's state_dict"
            )


class _BackUp:
    """The first callback, since the others may swap the weights outside of a step."""

    def __init__(self, state: ScriptState) -> None:
        self._state = state

    def on_validation_start(self, *_: Any) -> None:
        self._state.back_up_weights()

    on_train_epoch_end = on_train_end = on_validation_start


class _Committer:
    """Commits after each batch in which an optimizer has stepped."""

    _state: ScriptState

    def __init__(self, trainer: Any, checkpoint_every_seconds: float) -> None:
        self._trainer, self._interval = trainer, checkpoint_every_seconds
        self._has_stepped = False
        savers = trainer.checkpoint_callbacks
        self._with_default_folder = [one for one in savers if getattr(one, "dirpath", "") is None]

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._recovery = join_round(self._interval)
        if self._recovery and self._recovery.peek():
            # DDP need not broadcast weights that are about to be replaced.
            getattr(trainer.strategy, "_ddp_kwargs", {}).update(init_sync=False)
        process = trainer.strategy.process_dataloader

        @functools.wraps(process)
        def process_resumably(loader: Any) -> Any:
            return _Loader(process(loader), self) if trainer.training else process(loader)

        trainer.strategy.process_dataloader = process_resumably

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if len(trainer.fit_loop._combined_loader.flattened) > 1:
            raise BadInput("lockstep's resume takes one training loader: combine the data sets")
        self._commit_last(trainer, module)
        _warn_of_checkpoint_hooks([module, *trainer.callbacks])
        models = trainer.strategy.model, *_models_of_callbacks(trainer)
        tracked = items.named([*models, *trainer.optimizers])
        tracked["trainer"] = items.Item(_TrainerState(trainer, self._with_default_folder))
        refuse_if_sharded(tracked)
        self._state = ScriptState(tracked, self._recovery, step=trainer.global_step)
        trainer.callbacks = [_as_callback(_BackUp, trainer)(self._state), *trainer.callbacks]

    def _commit_last(self, trainer: Any, module: Any) -> None:
        """After the hooks that may change the state, but before a checkpoint's collectives."""

        def order(callback: Any) -> tuple[bool, bool]:
            is_checkpoint = any(kind.__name__ == "Checkpoint" for kind in type(callback).__mro__)
            return is_checkpoint, callback is self

        trainer.callbacks = sorted(trainer.callbacks, key=order)
        self._module_has_hook = not module.on_train_batch_end.__module__.endswith("core.hooks")
        end_batch = trainer._logger_connector.on_batch_end

        def commit_and_end_batch() -> None:
            self._commit()
            end_batch()

        trainer._logger_connector.on_batch_end = commit_and_end_batch

    def batches(self, loader: Any) -> Iterator[Any]:
        if self._state.position.epoch != self._trainer.current_epoch:
            self._state.begin_epoch(self._trainer.current_epoch)
        return self._state.rest_of_epoch(loader)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._has_stepped = True
        self._state.before_step(next(o for o in self._state.optimizers if o.target is optimizer))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not self._module_has_hook:
            self._commit()

    def _commit(self) -> None:
        if self._has_stepped:
            self._has_stepped = False
            self._state.commit(self._trainer.global_step)
