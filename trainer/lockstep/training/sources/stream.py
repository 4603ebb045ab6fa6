"""A stream's position, and which of its samples each step takes.

An epoch deals the shuffled shards to a fixed number of lanes. A lane reads its shards one after
another, and each step takes an equal share of its batch from every lane that has samples left. So
the batches do not depend on the number of ranks, and a rank reads only the lanes of its own rows.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from lockstep.errors import BadInput
from lockstep.training.sources.orders import steps_for
from lockstep.training.sources.reader import Bookmark
from lockstep.training.sources.shards import Split, shards_of
from lockstep_api.train import Train

# Enough to mix the shards in each batch, and few enough for one rank to hold them all open.
USUAL_LANES = 16


class Lane(NamedTuple):
    """How far one has been read."""

    taken: int = 0
    length: int | None = None
    """Known once its last shard has ended."""
    bookmark: Bookmark | None = None

    @property
    def left(self) -> float:
        return float("inf") if self.length is None else max(self.length - self.taken, 0)


def deal(lanes: list[Lane], batch_size: int) -> list[int]:
    """Each lane's share of the next batch, as if they took turns until it is full.

    So the length of a lane that does not run out makes no difference, known or not.
    """
    shares = [0] * len(lanes)
    while (wanted := batch_size - sum(shares)) and (
        active := [i for i, lane in enumerate(lanes) if shares[i] < lane.left]
    ):
        turns = int(
            min(max(wanted // len(active), 1), *(lanes[i].left - shares[i] for i in active))
        )
        for index in active[:wanted]:
            shares[index] += turns
    return shares


class Stream:
    """An item of the state: the lanes of the current epoch."""

    kind = "a stream"
    samples = None

    def __init__(self, train: Train, data: Any) -> None:
        self._train, self.shards = train, shards_of(data, "train_data")
        self.steps_per_epoch: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):  # most have no length
            self.steps_per_epoch = steps_for(max(len(data), train.batch_size), train)
        self.split: Split | None = None
        """Chosen at the run's first step."""
        self.lanes: list[Lane] = []
        self.checked_ranks = 1
        """The last number of ranks that were found to have the same stream."""

    def shards_in(self, lane: int, lanes: int, split: Split, epoch: int) -> list[int]:
        order = np.random.default_rng([self._train.seed, epoch]).permutation(split.shards)
        return list(order[lane::lanes].tolist())

    def state_dict(self) -> dict[str, Any]:
        lanes = [(taken, length, mark and tuple(mark)) for taken, length, mark in self.lanes]
        return {
            "split": self.split and tuple(self.split),
            "lanes": lanes,
            "checked": self.checked_ranks,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        split, fixed = saved["split"] and Split(*saved["split"]), self.shards.fixed_split
        if split and fixed and split != fixed:
            raise BadInput(
                f"the training data have {fixed.shards} shards here, and had {split.shards} when"
                " the run began: restore them, or use a new folder"
            )
        self.split, self.checked_ranks = split, saved["checked"]
        self.lanes = [
            Lane(n, length, mark and Bookmark(*mark)) for n, length, mark in saved["lanes"]
        ]
