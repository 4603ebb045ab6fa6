"""Keeps a restarted script in the run that it had in Weights & Biases, MLflow and TensorBoard.

A script's first run in a tracker is the same one in each of its processes, and so is its second.
"""

import functools
import inspect
import itertools
import os
from typing import Any

from lockstep.recovery.link import settings
from lockstep.script import entropy
from lockstep.script.imports import watcher

_MLFLOW_TAG = "lockstep.run"
# A killed process loses what it has not flushed, which by default is two minutes of it.
_FLUSH_SECONDS = 1

log_folders: list[str] = []
"""Those of this process's TensorBoard writers, in order."""
earlier_log_folders: list[str] = []
"""The same of the process that died, once `resume` has restored them."""


def install() -> None:
    watcher.after("wandb", _patch_wandb)
    watcher.after("mlflow.tracking.client", _patch_mlflow)
    for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        watcher.after(module, _patch_tensorboard)


def _run_id(tracker: str, ordinal: int) -> str | None:
    origin = (settings() or {}).get("origin")
    return origin and f"{entropy.number(origin, os.environ.get('RANK'), tracker, ordinal):016x}"


def _patch_wandb(wandb: Any) -> None:
    init, ordinals = wandb.init, itertools.count()

    @functools.wraps(init)
    def init_once(*arguments: Any, **options: Any) -> Any:
        is_chosen = any(options.get(name) for name in ("resume_from", "fork_from"))
        is_chosen |= "WANDB_SWEEP_ID" in os.environ
        if not is_chosen and (run_id := _run_id("wandb", next(ordinals))):
            if not (options.get("id") or os.environ.get("WANDB_RUN_ID")):
                options["id"] = run_id
            if not (options.get("resume") or os.environ.get("WANDB_RESUME")):
                options["resume"] = "allow"
        return init(*arguments, **options)

    wandb.init = init_once


def _patch_mlflow(module: Any) -> None:
    client = module.MlflowClient
    create_run, log_param, log_batch = client.create_run, client.log_param, client.log_batch
    ordinals = itertools.count()
    # MLflow refuses another value for a parameter, such as a folder that is named after the time.
    known_parameters: dict[str, set[str]] = {}

    @functools.wraps(create_run)
    def create_run_once(
        self: Any,
        experiment_id: str,
        start_time: Any = None,
        tags: Any = None,
        run_name: Any = None,
    ) -> Any:
        if not (key := _run_id("mlflow", next(ordinals))):
            return create_run(self, experiment_id, start_time, tags, run_name)
        for run in self.search_runs([experiment_id], f"tags.`{_MLFLOW_TAG}` = '{key}'"):
            known_parameters[run.info.run_id] = set(run.data.params)
            self.update_run(run.info.run_id, status="RUNNING")
            return self.get_run(run.info.run_id)
        tags = {**(tags or {}), _MLFLOW_TAG: key}
        return create_run(self, experiment_id, start_time, tags, run_name)

    @functools.wraps(log_param)
    def log_new_param(self: Any, run_id: str, key: str, value: Any, *rest: Any, **more: Any) -> Any:
        is_known = key in known_parameters.get(run_id, ())
        return value if is_known else log_param(self, run_id, key, value, *rest, **more)

    @functools.wraps(log_batch)
    def log_new_batch(
        self: Any, run_id: str, metrics: Any = (), params: Any = (), *rest: Any, **more: Any
    ) -> Any:
        new = [one for one in params if one.key not in known_parameters.get(run_id, ())]
        return log_batch(self, run_id, metrics, new, *rest, **more)

    client.create_run = create_run_once
    client.log_param = log_new_param
    client.log_batch = log_new_batch


def _patch_tensorboard(module: Any) -> None:
    init = module.SummaryWriter.__init__
    signature = inspect.signature(init)
    folder = list(signature.parameters)[1]

    @functools.wraps(init)
    def init_in_same_folder(self: Any, *arguments: Any, **options: Any) -> None:
        given = signature.bind(self, *arguments, **options)
        given.arguments.setdefault("flush_secs", _FLUSH_SECONDS)
        if len(log_folders) < len(earlier_log_folders):
            given.arguments[folder] = earlier_log_folders[len(log_folders)]
        init(*given.args, **given.kwargs)
        log_folders.append(str(getattr(self, folder)))

    module.SummaryWriter.__init__ = init_in_same_folder
