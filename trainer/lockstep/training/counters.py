"""The part of the training state that is plain numbers."""

import time
from dataclasses import dataclass, field
from typing import Any

_INITIAL_LOSS_SCALE = 65536.0
_GROWTH_STEPS = 2000


@dataclass
class Counters:
    """How far training has come, and what it last measured."""

    step: int = 0
    epoch: int = 0
    epoch_began: int = 0
    """The step after which the current epoch began."""
    stop: bool = False
    """A hook has called `context.stop()`, on this rank or on one that it has heard from."""
    samples: int = 0
    targets: float = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    """For their gradients, since the last update."""
    targets_per_sample: float = 0
    """In the last step. The next one's loss is scaled by it until its own count is known."""
    checked_step: int = 0
    learning_rate: float = 0
    metrics: dict[str, float] = field(default_factory=dict)
    evaluated: bool = False
    validation: dict[str, float] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    loss_scale: float = 1
    steps_at_scale: int = 0
    job_uid: str = ""
    started_at: float = 0
    kept_seconds: float = 0

    @property
    def phase(self) -> int:
        return int(self.evaluated)

    def begin_job(self, uid: str) -> None:
        """Goodput is a job's own: it starts over when another job resumes the run."""
        if uid != self.job_uid:
            self.job_uid, self.started_at, self.kept_seconds = uid, time.time(), 0
            self.skipped_in_a_row = 0  # its settings may be the cure

    @property
    def is_between_epochs(self) -> bool:
        return self.step == self.epoch_began

    def commit_step(
        self, samples: int, learning_rate: float, *, skipped: bool, ends_epoch: bool
    ) -> None:
        self.step += 1
        self.samples += samples
        self.skipped_steps += skipped
        self.learning_rate, self.evaluated = learning_rate, False
        if ends_epoch:
            self.epoch, self.epoch_began = self.epoch + 1, self.step

    def commit_evaluation(self, metrics: dict[str, float], best: dict[str, Any] | None) -> None:
        self.validation, self.best, self.evaluated = metrics, best or self.best, True

    def reset_loss_scale(self, precision: str) -> None:
        self.loss_scale = _INITIAL_LOSS_SCALE if precision == "fp16" else 1

    def adjust_loss_scale(self, *, overflowed: bool) -> None:
        """The rule and the defaults of torch's GradScaler."""
        self.steps_at_scale = 0 if overflowed else self.steps_at_scale + 1
        if overflowed:
            self.loss_scale = max(self.loss_scale / 2, 2**-24)
        elif self.steps_at_scale == _GROWTH_STEPS:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
