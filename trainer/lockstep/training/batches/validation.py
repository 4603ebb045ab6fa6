"""One rank's validation batches. Over all ranks, each sample comes once."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lockstep.training import seeds
from lockstep.training.batches.lanes import Buffer
from lockstep.training.batches.loader import load
from lockstep.training.batches.streamed import Collator
from lockstep.training.fetching import Batch, Fetcher, Request
from lockstep.training.sources import probing
from lockstep.training.sources.reader import Reader, Source, Task
from lockstep.training.sources.shards import Split
from lockstep.training.state import TrainingState


class ValidationBatches:
    """The shares of a stream may be uneven, so a rank that has run out goes on with `filler`."""

    def __init__(self, state: TrainingState, rank: int, ranks: int, readers: int) -> None:
        """The first `readers` ranks share the data."""
        self._state, self._rank, self._readers, train = state, rank, readers, state.train
        self._size = train.micro_batch_size or math.ceil(train.batch_size / ranks)
        self._needs_data = state.strategy.every_rank_evaluates
        self._source: Source | None = None
        if shards := state.validation_shards:
            self._source = Source(shards, train.seed, state.generators.of_data)
            is_known = shards.fixed_split or readers == 1
            self._split = (
                shards.fixed_split or Split()
                if is_known
                else probing.find_split(self._source, readers)
            )
            self._collate = Collator(state, self._source, self._split)

    def __iter__(self) -> Iterator[Batch]:
        state, seed = self._state, self._state.train.seed
        batches = self._streamed(self._source) if self._source else self._indexed()
        for number, batch in enumerate(batches):
            seeds.seed_all(seed, seeds.EVALUATION, self._rank, number)
            state.generators.of_passes.seed(seed, seeds.EVALUATION, self._rank, number)
            yield batch

    def filler(self) -> Batch:
        return self._collate(0, 0, {}, needs_data=self._needs_data)

    def _indexed(self) -> Iterator[Batch]:
        state, data, readers = self._state, self._state.recipe.validation_data, self._readers
        if data is None:
            return iter(())
        count = len(data)  # type: ignore[arg-type]
        indices = np.arange(self._rank, count if self._rank < readers else 0, readers)
        # As many on every rank, since they vote after some, and the model may call collectives.
        starts = range(0, math.ceil(count / readers), self._size)
        stand_in = 0 if self._needs_data else None
        requests = [Request(0, 0, indices[i : i + self._size], stand_in) for i in starts]
        fetcher = Fetcher(data, state.recipe, state.train.seed, state.generators.of_data)
        return load(fetcher, requests, state.train.loader_workers, state.device)

    def _streamed(self, source: Source) -> Iterator[Batch]:
        if self._rank >= self._readers:
            return
        # With fewer shards than ranks, those that read the same shard take turns.
        groups = min(self._split.shards, self._readers)
        turn, group = divmod(self._rank, groups)
        turns = len(range(group, self._readers, groups))
        task = Task(list(range(group, self._split.shards, groups)), self._split, 0)
        buffer, count = Buffer(0, Reader(source, task).read), self._size * turns
        for start in itertools.count(0, count):
            if not (samples := buffer.get(start, count, lambda: None)):
                return
            mine: dict[int, Any] = dict(list(enumerate(samples, start))[turn::turns])
            yield self._collate(0, 0, mine, needs_data=self._needs_data)
