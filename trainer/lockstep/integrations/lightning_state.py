"""What a Lightning Trainer keeps outside its module and its callbacks: counters and metrics."""

import contextlib
import copy
import json
from collections.abc import Mapping
from typing import Any

import torch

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
