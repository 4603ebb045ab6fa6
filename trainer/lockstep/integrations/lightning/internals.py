"""All that Lockstep knows of Lightning beyond its public names: its loops' counters, the metrics
that it is reducing, and the way into the middle of an epoch."""

import contextlib
import copy
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lockstep.integrations.hooks import replaced
from lockstep.tracking import namespaces
from lockstep.tracking.namespaces import Namespace

_ARGUMENTS_OF_LOG = [
    "fx",
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "add_dataloader_idx",
    "metric_attribute",
]


class StateDicts:
    """Those of the callbacks, the data module and the schedulers, which may be more than their
    attributes. A checkpoint of format 2 has the Trainer's progress here too."""

    def __init__(self, trainer: Any, progress: "Progress") -> None:
        self._trainer = trainer
        self._progress = progress

    def _stateful(self) -> dict[str, Any]:
        trainer = self._trainer
        found = {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        found |= {f"scheduler_{n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
        found |= {callback.state_key: callback for callback in trainer.callbacks}
        return {name: one for name, one in found.items() if one is not None}

    def state_dict(self) -> dict[str, Any]:
        states = {name: one.state_dict() for name, one in self._stateful().items()}
        return {"objects": {name: state for name, state in states.items() if state}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, one in self._stateful().items():
            if state := saved["objects"].get(name):
                if "trackers" in saved and "dirpath" in state:
                    one.dirpath = state["dirpath"]  # or no best score would count
                one.load_state_dict(state)
        if "trackers" in saved:
            self._trainer.should_stop = saved["shouldStop"]
            for name in ("trackers", "epoch", "loggedStep", "metrics"):
                self._progress.write(name, saved[name])


class Progress:
    """The counters of the Trainer's loops, and the metrics that it has logged or is reducing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        self._saved_trackers: dict[str, Any] = {}
        self._first_batch = 0

    def note_first_batch(self) -> None:
        """At an epoch's start. After a checkpoint of its own, Lightning counts on from there,
        though it reads its loader from the beginning."""
        self._first_batch = self._loop.batch_progress.current.ready

    def move_to(self, taken: int) -> int:
        """After a restart, in which the loader has given that many batches. Returns how many of
        them Lightning has yet to fetch, as it does ahead of a loader with no length."""
        batches = self._loop.batch_progress.current
        moved: int = self._first_batch + taken - batches.ready
        if self._trainer.fit_loop._data_fetcher.length is None:
            return moved
        vars(batches).update({name: count + moved for name, count in vars(batches).items()})
        return 0  # another number of ranks may have moved the place

    def _trackers(self) -> dict[str, Any]:
        loop = self._loop
        return {
            "batches": loop.batch_progress,
            "schedulers": loop.scheduler_progress,
            "automatic": loop.automatic_optimization.optim_progress,
            "manual": loop.manual_optimization.optim_step_progress,
        }

    def read(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        return {
            "trackers": json.dumps({name: _fields(one) for name, one in self._trackers().items()}),
            "epoch": trainer.current_epoch,
            "firstBatch": [self._first_batch],
            "loggedStep": loop._batches_that_stepped,
            "skipsBackward": trainer.fit_loop._skip_backward,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "results": [_describe(one) for one in loop._results.values() if one.meta.on_epoch],
        }

    def write(self, name: str, value: Any) -> None:
        trainer, loop = self._trainer, self._loop
        if name == "trackers":
            self._saved_trackers = json.loads(value) if isinstance(value, str) else value
            self.load_trackers()
        elif name == "epoch":
            progress = trainer.fit_loop.epoch_progress
            for counters in (progress.total, progress.current):
                # Within an epoch, the first two are one ahead.
                ahead = counters.ready - counters.processed
                vars(counters).update(ready=value + ahead, started=value + ahead)
                vars(counters).update(processed=value, completed=value)
        elif name == "firstBatch":
            self._first_batch = value[0]
        elif name == "loggedStep":
            loop._batches_that_stepped = value
        elif name == "skipsBackward":
            trainer.fit_loop._skip_backward = value
        elif name == "metrics":
            trainer._logger_connector._callback_metrics.update(value)
        else:
            for result in value:
                self._log_again(*result)

    def load_trackers(self) -> None:
        for name, tracker in self._trackers().items():
            tracker.load_state_dict(copy.deepcopy(self._saved_trackers[name]))

    def _log_again(self, arguments: dict[str, Any], sync: dict[str, Any], state: Any) -> None:
        results, strategy = self._loop._results, self._trainer.strategy
        key = f"{arguments['fx']}.{arguments['name']}"
        if key not in results:
            value = torch.zeros((), device=strategy.root_device)
            first = value if state["is_tensor"] else state["value"]
            # As by the module's own call, but with no value and so no collective.
            with contextlib.ExitStack() as undo:
                results.update_metrics = lambda *_: None
                undo.callback(delattr, results, "update_metrics")
                results.log(
                    value=first, batch_size=1, sync_dist_fn=strategy.reduce, **arguments | sync
                )
        vars(results[key]).update({name: one for name, one in state.items() if name != "value"})
        results[key].value = state["value"]
        results[key]._computed = None


def _describe(result: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A metric of `self.log`: the arguments of that call, and what has been summed so far."""
    meta, sync = result.meta, result.meta.sync
    arguments = {name: getattr(meta, name) for name in _ARGUMENTS_OF_LOG}
    of_sync = {"reduce_fx": meta.reduce_fx, "sync_dist": sync.should}
    of_sync["rank_zero_only"] = sync.rank_zero_only
    names = "is_tensor", "value", "cumulated_batch_size", "has_reset", "_update_count"
    state = {
        name: getattr(result, name) for name in (*names, "_forward_cache") if hasattr(result, name)
    }
    return arguments, of_sync, state


def _fields(tracker: Any) -> Any:
    """As `dataclasses.asdict`, which takes ten times as long."""
    if not hasattr(tracker, "__dataclass_fields__"):
        return tracker
    return {name: _fields(value) for name, value in vars(tracker).items()}


def attributes_of(trainer: Any) -> list[Namespace]:
    """Its settings, which a callback may change, and whatever a subclass adds."""

    def is_setting(name: str, _: Any) -> bool:
        return name not in ("callbacks", "state")

    def is_limit(name: str, _: Any) -> bool:
        return name in ("max_epochs", "min_epochs")

    return [
        namespaces.of_some("trainer", vars(trainer), is_setting),
        namespaces.of_some("trainer.fit_loop", vars(trainer.fit_loop), is_limit),
    ]


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def is_called_by_loop() -> bool:
    """For a loader's `__iter__`: whether the fit loop has called that."""
    return str(sys._getframe(2).f_globals.get("__name__")).endswith(".combined_loader")


def experiment_of(logger: Any) -> Any:
    """Without making one, as the property would."""
    return vars(logger).get("_experiment")


def is_spawning(strategy: Any) -> bool:
    return type(strategy.launcher).__name__ == "_MultiProcessingLauncher"


def after_each_batch(
    trainer: Any, action: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Later than any hook, since the module's own comes after the callbacks'."""
    end_batch = trainer._logger_connector.on_batch_end

    def act_and_end_batch() -> None:
        action()
        end_batch()

    return replaced(trainer._logger_connector, "on_batch_end", act_and_end_batch)


def resuming_from(trainer: Any, path: str | None) -> contextlib.AbstractContextManager[None]:
    """Meanwhile the Trainer loads that checkpoint, or none, whatever `fit` was given."""
    connector = trainer._checkpoint_connector
    start = connector.resume_start
    return replaced(connector, "resume_start", lambda _, *rest, **more: start(path, *rest, **more))


def _forget_own_checkpoint(trainer: Any) -> None:
    """Its first iteration after one is special, and is long over."""
    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = False
        getattr(loop, "on_iteration_done", bool)()
    for counters in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
        vars(counters).update(dict.fromkeys(vars(counters), counters.processed))


def go_on_within_epoch(
    trainer: Any, progress: Progress, reopen: Callable[[], None], after_step: Callable[[], None]
) -> None:
    """Leads Lightning into the epoch that was under way, even if that was its last."""
    _forget_own_checkpoint(trainer)
    loop = trainer.fit_loop.epoch_loop
    limits = loop.max_steps, trainer.should_stop
    loop.max_steps, trainer.should_stop = -1, False

    def go_on(fetcher: Any) -> None:
        """In place of the start of this one epoch: the rest of the step that was committed."""
        del loop.on_run_start
        loop.max_steps, trainer.should_stop = limits
        progress.load_trackers()  # which the epoch's start has reset
        reopen()
        batches = loop.batch_progress.current
        iter(fetcher)
        fetcher.fetched += batches.ready
        fetcher._start_profiler = loop._on_before_fetch
        fetcher._stop_profiler = loop._on_after_fetch
        if batches.ready:
            trainer._logger_connector._first_loop_iter = False  # or it would reset the metrics
        if batches.completed < batches.ready:
            loop.batch_progress.increment_completed()
            loop.on_advance_end(fetcher)
            after_step()

    loop.on_run_start = go_on
