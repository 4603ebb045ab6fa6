"""Which indices each step takes. No order depends on the number of ranks."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from lockstep.errors import BadInput
from lockstep.tracking import reach
from lockstep.tracking.generators import Generators
from lockstep.training import seeds
from lockstep_api.train import Train

Indices = NDArray[np.int64]

# A sampler with no length that yields this many times the data set is taken for an endless one.
_MAX_OVERSAMPLING = 100


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, samples: int) -> Indices:
    return np.random.default_rng([seed, epoch]).permutation(samples)


def steps_for(samples: int, train: Train) -> int:
    steps = samples / train.batch_size
    if not (whole := math.floor(steps) if train.drop_last else math.ceil(steps)):
        raise BadInput(f"spec.train.dropLast leaves no batch of {samples} samples: lower batchSize")
    return whole


class Shuffled:
    """The default: each epoch is a permutation, which is a pure function of the seed."""

    kind = "shuffled data"

    def __init__(self, train: Train, samples: int) -> None:
        self._train, self.samples = train, samples
        self.steps_per_epoch = steps_for(samples, train)

    def is_known(self, epoch: int) -> bool:
        return True

    def steps_in(self, epoch: int) -> int:
        return self.steps_per_epoch

    def batch(self, epoch: int, number: int) -> Indices:
        size = self._train.batch_size
        return _shuffled(self._train.seed, epoch, self.samples)[number * size :][:size]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        pass


class Sampled:
    """The order of `Recipe.sampler`. It is drawn when an epoch begins, and is then saved.

    Drawing it again after a fault could give another, since hooks may have changed the sampler.
    """

    kind = "a sampler"

    def __init__(self, train: Train, samples: int, sampler: Any, is_own: reach.Predicate) -> None:
        self._train, self.samples, self._sampler = train, samples, sampler
        self._parts: list[Any] = [sampler, getattr(sampler, "sampler", None)]
        if any(isinstance(one, DistributedSampler) and one.num_replicas > 1 for one in self._parts):
            raise BadInput(
                "Recipe.sampler is a DistributedSampler, but Lockstep splits each batch over the"
                " ranks itself: give a sampler over the whole data set, or none"
            )
        self._generators = Generators(reach.walk_data({"sampler": sampler}, is_own))
        self.draw(0)
        self.steps_per_epoch = self.steps_in(0)

    def is_known(self, epoch: int) -> bool:
        return epoch == self._epoch

    def steps_in(self, epoch: int) -> int:
        return len(self._bounds) - 1

    def batch(self, epoch: int, number: int) -> Indices:
        return self._indices[self._bounds[number] : self._bounds[number + 1]]

    def draw(self, epoch: int) -> None:
        seeds.seed_all(self._train.seed, seeds.SAMPLER, epoch)
        self._generators.seed(self._train.seed, seeds.SAMPLER, epoch)
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        items = list(self._items())
        if items and np.ndim(items[0]):
            bounds = np.cumsum([0, *filter(None, map(len, items))])
            indices = self._checked(list(itertools.chain.from_iterable(items)), epoch)
        else:
            indices = self._checked(items, epoch)
            ends = np.arange(steps_for(len(indices), self._train) + 1) * self._train.batch_size
            bounds = ends.clip(max=len(indices))
        self._epoch, self._indices, self._bounds = epoch, indices, bounds

    def _items(self) -> Iterator[Any]:
        limit = _MAX_OVERSAMPLING * self.samples
        for number, item in enumerate(self._sampler):
            if number == limit and not hasattr(self._sampler, "__len__"):
                raise BadInput(
                    f"Recipe.sampler has not ended after {limit} items: let it yield one epoch"
                )
            yield item.tolist() if isinstance(item, torch.Tensor) else item

    def _checked(self, items: list[Any], epoch: int) -> Indices:
        if not items:
            raise BadInput(f"Recipe.sampler yields nothing for epoch {epoch + 1}")
        if (indices := np.array(items)).dtype.kind not in "iu" or indices.ndim != 1:
            raise BadInput(
                f"Recipe.sampler must yield indices or lists of indices, not {items[0]!r:.60}"
            )
        if len(stray := indices[(indices < 0) | (indices >= self.samples)]):
            raise BadInput(
                f"Recipe.sampler yields the index {stray[0]}, but train_data has {self.samples}"
                " samples: build it over that data set"
            )
        return indices.astype(np.int64)

    def state_dict(self) -> dict[str, Any]:
        indices, bounds = map(torch.from_numpy, (self._indices, self._bounds))
        return {"epoch": self._epoch, "indices": indices, "bounds": bounds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._epoch = saved["epoch"]
        self._indices, self._bounds = (saved[k].cpu().numpy() for k in ("indices", "bounds"))
