"""For PyTorch Lightning, as `lightning` or as `pytorch_lightning`.

`attach` is called for every Trainer of a job. `resume` is for a script that asks for protection:
`trainer.fit(model, loader, ckpt_path=resume(trainer))`.
"""

import functools
import os
from typing import Any

from lockstep.errors import BadInput
from lockstep.integrations.hooks import CHECKPOINT_EVERY_SECONDS
from lockstep.integrations.lightning import callbacks, internals
from lockstep.integrations.lightning.committer import Committer
from lockstep.integrations.lightning.reporter import Reporter
from lockstep.script import auto_resume, trainings
from lockstep.tracking import reach

__all__ = ["resume"]

OLDEST = "2.2"
_LIBRARIES = "lightning", "pytorch_lightning"
_SHARDING = "DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"
_TUNING = "LearningRateFinder", "BatchSizeFinder"


def resume(
    trainer: Any, *, checkpoint_every_seconds: float = CHECKPOINT_EVERY_SECONDS
) -> str | None:
    """Commits each of the Trainer's steps, and restores the last one when training starts.

    Unlike `autoResume` it fails the job where it cannot. It returns None, since Lightning's own
    resuming neither finds its place in an epoch's data nor runs the validation that was due.
    """
    if obstacle := _obstacle(trainer):
        raise BadInput(f"lockstep's resume cannot be used, since {obstacle}")
    if Committer.of(trainer) is None:
        package = trainings.calling_package()
        Committer.attach(trainer, checkpoint_every_seconds, package, is_automatic=False)
    return None


def attach(trainer: Any, base: Any) -> None:
    _watch_fit(base)
    trainer.callbacks.append(callbacks.with_base(Reporter, trainer)())
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        callbacks.allow_saving_config_again(trainer)


def _obstacle(trainer: Any) -> str | None:
    if problem := auto_resume.too_old(callbacks.package_of(trainer).partition(".")[0], OLDEST):
        return problem
    if reach.is_a(trainer.strategy, *_SHARDING):
        return (
            f"{type(trainer.strategy).__name__} is not supported: use Lightning's own checkpoints,"
            " or train with ModelParallelStrategy or strategy='ddp'"
        )
    return None


def _obstacle_to_auto_resume(trainer: Any) -> str | None:
    if obstacle := _obstacle(trainer):
        return obstacle
    if any(reach.is_a(one, *_TUNING) for one in trainer.callbacks):
        return "Lightning's tuner trains within this fit: tune in a fit of its own"
    if internals.is_spawning(trainer.strategy):
        return "the Trainer spawns its ranks: set strategy='ddp'"
    cure = "set strategy='ddp', devices and num_nodes"
    return auto_resume.apart_from_job(trainer.world_size, cure)


@functools.cache
def _watch_fit(base: Any) -> None:
    """On the class, so that a subclass's own `fit` comes first."""
    fit = base.fit

    @functools.wraps(fit)
    def fit_protected(trainer: Any, *arguments: Any, **options: Any) -> Any:
        committer = Committer.of(trainer)
        is_automatic = committer is None
        if committer is None:
            if not auto_resume.applies(_obstacle_to_auto_resume(trainer)):
                return fit(trainer, *arguments, **options)
            package = trainings.calling_package(*_LIBRARIES)
            committer = Committer.attach(
                trainer, CHECKPOINT_EVERY_SECONDS, package, is_automatic=True
            )
        try:
            with auto_resume.training(is_automatic=is_automatic):
                return fit(trainer, *arguments, **options)
        finally:
            if is_automatic:
                committer.detach()

    base.fit = fit_protected
