"""When training ends, evaluates and samples images."""

import functools
from dataclasses import dataclass

from lockstep.training.counters import Counters
from lockstep_api.train import Train


@dataclass(frozen=True)
class Plan:
    """Steps count from 1 and epochs from 0."""

    train: Train
    steps_per_epoch: int | None
    """For schedules and the ETA. With a sampler or a stream it is an estimate, or unknown."""
    validates: bool = False
    samples_images: bool = False

    @functools.cached_property
    def total_steps(self) -> int | None:
        return self.train.steps or (self.train.epochs or 0) * (self.steps_per_epoch or 0) or None

    def expected_steps(self, counters: Counters) -> int | None:
        """The total to show. Finished epochs are the best guide to the length of the others."""
        if self.train.epochs and counters.epoch:
            return round(counters.epoch_began / counters.epoch * self.train.epochs)
        return self.total_steps

    def is_over(self, counters: Counters) -> bool:
        if self.train.steps:
            return counters.step >= self.train.steps
        return counters.epoch >= (self.train.epochs or 0)

    def evaluates_after(self, counters: Counters, *, is_last: bool) -> bool:
        every = self.train.evaluate.every_steps
        is_due = counters.step % every == 0 if every else counters.is_between_epochs
        return self.validates and counters.step > 0 and (is_due or is_last)

    def samples_after(self, counters: Counters, *, is_last: bool) -> bool:
        every = self.train.sample_every_epochs or 1
        is_due = counters.is_between_epochs and counters.epoch % every == 0
        return self.samples_images and counters.step > 0 and (is_due or is_last)
