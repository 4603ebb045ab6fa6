"""What a script has built by the time of `resume`, to compare with what its next process builds.

Its numbers show changed hyperparameters, its paths a folder that is named after the time, and its
data sets another split.
"""

import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Dataset

from lockstep.script import folders, reading
from lockstep.state import packing
from lockstep.tracking import ownership
from lockstep.tracking.changes import Changes
from lockstep.tracking.namespaces import Namespace

Built = dict[str, dict[str, Any]]

_MAX_SETTINGS = 2000
_MAX_PATH = 1024
_MAX_NAMED = 8
_SAMPLES = 256
_SCRIPT = "script"


def variables(
    changes: Changes, frames: Sequence[Namespace]
) -> Iterator[tuple[Namespace, str, Any]]:
    for namespace in (*frames, *changes.namespaces):
        for key, value in changes.built.get(namespace.identity, {}).items():
            if isinstance(key, str):
                yield namespace, key, value


def _is_path(value: Any) -> bool:
    if not issubclass(type(value), str | PurePath) or not 0 < len(text := str(value)) < _MAX_PATH:
        return False
    has_digit = any(map(str.isdigit, text))
    return has_digit and "://" not in text and ("/" in text or os.path.isdir(text))


def _digest(value: Any) -> tuple[int, int] | None:
    """Of what a data set holds. A list of files may have moved, so only its length counts."""
    if issubclass(type(value), Tensor) or packing.is_array(value):
        return 0, reading.fingerprint(reading.sample_of(value))
    if type(value) in (list, tuple, range):
        numbers = [one for one in value[:: len(value) // _SAMPLES + 1] if type(one) is int]
        return len(value), zlib.crc32(repr(numbers).encode())
    return None


def describe(changes: Changes, frames: Sequence[Namespace], paths: Mapping[str, str]) -> Built:
    """`paths` are those that are in no variable."""
    built: Built = {"numbers": {}, "paths": dict(paths), "data": {}}
    datasets = (one for one in changes.objects.values() if issubclass(type(one), Dataset))
    of_datasets = {id(vars(one)) for one in datasets if hasattr(one, "__dict__")}
    for namespace, key, value in variables(changes, frames):
        name = f"{namespace.path}.{key}"
        if type(value) in (int, float, bool) and len(built["numbers"]) < _MAX_SETTINGS:
            if not ownership.is_clock(key, value):
                built["numbers"][name] = value
        elif _is_path(value) and not ownership.is_credential(key, value):
            built["paths"][name] = str(value)
        elif namespace.identity in of_datasets:
            held = value if type(value) is tuple and all(map(torch.is_tensor, value)) else [value]
            if any(digests := list(map(_digest, held))):
                built["data"][name] = digests
    return built


def other_data(old: Built, new: Built) -> str | None:
    """The first of the data sets' variables that differs."""
    both = (name for name in old["data"] if name in new["data"])
    return next((name for name in both if old["data"][name] != new["data"][name]), None)


def identify(values: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and the names among a training's settings, and its script."""
    plain = {str(k): v for k, v in values.items() if type(v) in (int, float, str) and v == v}
    unstamped = {k: folders.without_stamps(v) for k, v in plain.items() if type(v) is str}
    return plain | unstamped | {_SCRIPT: os.path.basename(sys.argv[0])}


def other_training(old: Built, new: Built, is_finished: bool) -> str | None:
    """The first setting that tells them apart. A name may be random, as a temporary folder's is,
    so it counts only where a script may have skipped a training."""
    then, now = old.get("identity", {}), new.get("identity", {})
    counted = (k for k in then if is_finished or k == _SCRIPT or type(then[k]) is not str)
    return next((name for name in counted if now.get(name, then[name]) != then[name]), None)


def changed(old: Built, new: Built, is_trained: Any) -> str | None:
    """In words. `is_trained` says by its name whether training has since set a variable itself."""
    lines = [
        f"{name.partition(':')[2].partition('.')[2] or name} {value} -> {new['numbers'][name]}"
        + " (but the run has changed it since)" * (is_trained(name) and not name.endswith(".lr"))
        for name, value in old["numbers"].items()
        if repr(new["numbers"].get(name, value)) != repr(value)
    ]
    more = [f"{len(lines) - _MAX_NAMED} more"] * (len(lines) > _MAX_NAMED)
    return ", ".join(lines[:_MAX_NAMED] + more) or None


def apply_learning_rates(old: Built, new: Built, changes: Changes, is_trained: Any) -> None:
    """A rate that a schedule has changed goes on as if the run had begun with the new one."""
    for path, group in changes.objects.items():
        if type(group) is dict and "params" in group and is_trained(f"{path}.lr"):
            name = f"{path}.{'initial_lr' if f'{path}.initial_lr' in old['numbers'] else 'lr'}"
            before, now = old["numbers"].get(name), new["numbers"].get(name)
            if before and now is not None and before != now:
                group["lr"] = group["lr"] * now / before
    for scheduler in changes.objects.values():
        # Its function may be another, as with a warm-up for more steps.
        if type(scheduler) is LambdaLR and scheduler.last_epoch > 0:
            groups, rates = scheduler.optimizer.param_groups, scheduler.base_lrs
            for index, function in enumerate(scheduler.lr_lambdas[: len(groups)]):
                rate = rates[index] * function(scheduler.last_epoch)
                if rate != scheduler._last_lr[index]:
                    groups[index]["lr"] = scheduler._last_lr[index] = rate
