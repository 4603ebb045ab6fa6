"""Which samples each step takes and which rank takes them: pure functions of the step."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lockstep.collectives.place import Place
from lockstep_api.train import Train

Indices = NDArray[np.int64]


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, samples: int) -> Indices:
    return np.random.default_rng([seed, epoch]).permutation(samples)


def _part(indices: Indices, number: int, parts: int) -> Indices:
    rows = Place(number, parts).rows_of(len(indices))
    return indices[rows.start : rows.stop]


@dataclass(frozen=True)
class Plan:
    """Steps count from 1 and epochs from 0."""

    train: Train
    samples: int
    validates: bool = False
    samples_images: bool = False

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        steps = self.samples / self.train.batch_size
        return math.floor(steps) if self.train.drop_last else math.ceil(steps)

    @functools.cached_property
    def total_steps(self) -> int:
        return self.train.steps or (self.train.epochs or 0) * self.steps_per_epoch

    def epochs_in(self, steps: int) -> int:
        return steps // self.steps_per_epoch

    def size_of(self, step: int) -> int:
        before = (step - 1) % self.steps_per_epoch * self.train.batch_size
        return min(self.train.batch_size, self.samples - before)

    def batch(self, step: int) -> Indices:
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * self.train.batch_size
        return _shuffled(self.train.seed, epoch, self.samples)[start : start + self.size_of(step)]

    def passes(self, step: int, ranks: int) -> int:
        micro = self.train.micro_batch_size
        return math.ceil(self.size_of(step) / (ranks * micro)) if micro else 1

    def shards(self, step: int, rank: int, ranks: int) -> list[Indices]:
        """One for each forward pass. All ranks make the same number of passes."""
        batch, passes = self.batch(step), self.passes(step, ranks)
        return [_part(_part(batch, number, passes), rank, ranks) for number in range(passes)]

    def evaluates_after(self, step: int) -> bool:
        every = self.train.evaluate.every_steps or self.steps_per_epoch
        return self.validates and self._is_multiple_or_last(step, every)

    def samples_after(self, step: int) -> bool:
        every = (self.train.sample_every_epochs or 1) * self.steps_per_epoch
        return self.samples_images and self._is_multiple_or_last(step, every)

    def _is_multiple_or_last(self, step: int, every: int) -> bool:
        return step > 0 and (step % every == 0 or step >= self.total_steps)
