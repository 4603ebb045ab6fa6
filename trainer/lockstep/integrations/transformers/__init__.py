"""For the Hugging Face Trainer and its subclasses.

`attach` is called for every Trainer of a job. `resume` is for a script that asks for protection:
`trainer.train(resume_from_checkpoint=resume(trainer))`.
"""

import functools
from typing import Any

from lockstep.errors import BadInput
from lockstep.integrations.hooks import CHECKPOINT_EVERY_SECONDS
from lockstep.integrations.transformers import internals
from lockstep.integrations.transformers.committer import Committer
from lockstep.integrations.transformers.reporter import Reporter
from lockstep.script import auto_resume, trainings

__all__ = ["resume"]

OLDEST = "4.57"
_LIBRARIES = "transformers", "trl", "sentence_transformers", "accelerate", "contextlib"


def resume(
    trainer: Any, *, checkpoint_every_seconds: float = CHECKPOINT_EVERY_SECONDS
) -> str | None:
    """Commits each step of the Trainer's trainings, and restores the last one when they start.

    Unlike `autoResume` it fails the job where it cannot. It returns None, since the Trainer's own
    checkpoints have no state of a rank's own.
    """
    if obstacle := _obstacle(trainer):
        raise BadInput(f"lockstep's resume cannot be used, since {obstacle}")
    if Committer.of(trainer) is None:
        package = trainings.calling_package()
        Committer(trainer, checkpoint_every_seconds, package, is_automatic=False).attach()
    return None


def attach(trainer: Any, base: Any) -> None:
    _watch_train(base)
    trainer.add_callback(Reporter(trainer))


def _obstacle(trainer: Any) -> str | None:
    return (
        auto_resume.too_old("transformers", OLDEST)
        or internals.unknown_loop()
        or internals.unknown_sharding(trainer)
    )


def _obstacle_to_auto_resume(trainer: Any, trial: Any) -> str | None:
    if obstacle := _obstacle(trainer):
        return obstacle
    if trial is not None:
        return "a hyperparameter search chooses its trials anew: give each a job of its own"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may choose another size after a restart: set the size yourself"
    return auto_resume.apart_from_job(trainer.args.world_size, "on CPUs set use_cpu=True")


@functools.cache
def _watch_train(base: Any) -> None:
    """On the class, so that a subclass's own `train` comes first."""
    train = base.train

    @functools.wraps(train)
    def train_protected(trainer: Any, *arguments: Any, **options: Any) -> Any:
        options |= dict(zip(("resume_from_checkpoint", "trial"), arguments, strict=False))
        if len(arguments) > 2:
            options["ignore_keys_for_eval"] = arguments[2]
        if committer := Committer.of(trainer):
            return committer.train(train, options)
        if not auto_resume.applies(_obstacle_to_auto_resume(trainer, options.get("trial"))):
            return train(trainer, **options)
        package = trainings.calling_package(*_LIBRARIES)
        committer = Committer(trainer, CHECKPOINT_EVERY_SECONDS, package, is_automatic=True)
        committer.attach()
        try:
            return committer.train(train, options)
        finally:
            committer.detach()

    base.train = train_protected
