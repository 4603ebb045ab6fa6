"""Tells Lightning's classes apart by name, since each of its two packages has its own."""

import functools
import importlib
from typing import Any

from lockstep.tracking import reach

_TRAINER_MODULE = ".trainer.trainer"


def package_of(trainer: Any) -> str:
    modules = (kind.__module__ for kind in reversed(type(trainer).__mro__))
    return next(one for one in modules if one.endswith(_TRAINER_MODULE)).removesuffix(
        _TRAINER_MODULE
    )


def with_base(hooks: type, trainer: Any) -> Any:
    """That class as a callback. A Trainer accepts only those of its own package's base class."""
    return _subclass(hooks, package_of(trainer))


@functools.cache
def _subclass(hooks: type, package: str) -> type:
    base = importlib.import_module(package).Callback
    return type(f"Lockstep{hooks.__name__}", (hooks, base), {"__module__": __name__})


def allow_saving_config_again(trainer: Any) -> None:
    """LightningCLI refuses to start if it finds the `config.yaml` of the attempt before."""
    for callback in trainer.callbacks:
        if reach.is_a(callback, "SaveConfigCallback"):
            callback.overwrite = True
