"""The training batches of a stream. `sources.stream` says which samples a step takes.

The ranks read one step ahead, and tell each other where lanes end and where they have bookmarks.
So every rank knows the whole position, and whether this step is the epoch's last.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.notices import notice
from lockstep.training.batches.base import StepData, passes_for
from lockstep.training.batches.lanes import Buffer, Readers
from lockstep.training.batches.loader import Delivery
from lockstep.training.fetching import Batch, Fetcher, Request
from lockstep.training.sources import probing
from lockstep.training.sources.reader import Bookmark, Source, Task, first_samples
from lockstep.training.sources.shards import Split
from lockstep.training.sources.stream import USUAL_LANES, Lane, Stream, deal
from lockstep.training.state import TrainingState
from lockstep_api.text import plural

# A recovery reads about this many steps' samples again, from the bookmarks up to the position.
_BOOKMARK_STEPS = 8


class _Step(NamedTuple):
    """A batch on which all ranks have agreed."""

    size: int
    samples: dict[int, Any]
    """This rank's, by their numbers in the epoch."""
    lanes: list[Lane]
    """After it."""


class Collator:
    """Makes batches of samples that have been read already."""

    def __init__(self, state: TrainingState, source: Source, split: Split) -> None:
        self._state, self._source, self._split = state, source, split
        self._deliver, self._stand_ins = Delivery(state.device), list[Any]()

    def __call__(
        self, step: int, epoch: int, samples: dict[int, Any], *, needs_data: bool
    ) -> Batch:
        request = Request(step, epoch, np.array(list(samples), np.int64))
        batch = self._fetcher(samples)[request]
        if batch.data is None and needs_data and not batch.problem:
            task = Task(list(range(self._split.shards)), self._split, 0)
            self._stand_ins = self._stand_ins or first_samples(self._source, task, 8)
            nothing = request._replace(indices=request.indices[:0], stand_in=0)
            batch = self._fetcher(self._stand_ins)[nothing]
        return self._deliver(batch)

    def _fetcher(self, samples: Any) -> Fetcher:
        return Fetcher(samples, self._state.recipe, self._source.seed, self._source.generators)


class StreamedBatches:
    """Reads the lanes that hold this rank's rows of each batch."""

    def __init__(self, state: TrainingState, stream: Stream, group: Group) -> None:
        self._state, self._stream, self._group, train = state, stream, group, state.train
        source = Source(stream.shards, train.seed, state.generators.of_data)
        readers = min(group.size * max(train.loader_workers, 1), train.batch_size)
        self._split = split = stream.split or self._agree_on_split(source, readers)
        if group.size not in (1, stream.checked_ranks):
            probing.check_alike(source, split, group)
        count = min(split.shards, train.batch_size, max(USUAL_LANES, readers))
        self._lanes = stream.lanes or [Lane()] * count
        if len(self._lanes) < group.size:
            notice(
                f"{group.size} ranks read train_data in {plural(len(self._lanes), 'part')}, so"
                " they also read samples that they do not train on: give it more shards"
            )
        self._readers = Readers(source, train.loader_workers)
        self._collate = Collator(state, source, split)
        self._buffers: dict[int, Buffer] = {}
        self._next: _Step | None = None
        self._passes: list[dict[int, Any]] = []

    def _agree_on_split(self, source: Source, readers: int) -> Split:
        return Split(*self._group.gather(probing.find_split(source, readers))[0])

    def begin_step(self) -> StepData:
        if (step := self._next or self._agree(self._lanes)) is None:
            cure = "no full batch: lower batchSize, or remove dropLast"
            what = cure if self._state.train.drop_last else "no sample: check its files and filters"
            raise BadInput(
                f"in epoch {self._state.counters.epoch + 1}, Recipe.train_data gives {what}"
            )
        self._next = self._agree(step.lanes)
        self._lanes = step.lanes if self._next else [Lane()] * len(step.lanes)
        if not self._next:
            self._buffers.clear()
        passes, rows = (
            passes_for(step.size, self._group.size, self._state.train),
            list(step.samples.items()),
        )
        parts = (Place(number, passes).rows_of(len(rows)) for number in range(passes))
        self._passes = [dict(rows[part.start : part.stop]) for part in parts]
        return StepData(step.size, len(rows), passes, ends_epoch=self._next is None)

    def _agree(self, lanes: list[Lane]) -> _Step | None:
        """The next batch, or None at the epoch's end. It is dealt again if a lane falls short."""
        train, lanes = self._state.train, list(lanes)
        while True:
            shares = deal(lanes, train.batch_size)
            if (size := sum(shares)) < (train.batch_size if train.drop_last else 1):
                return None
            samples, news = self._read(lanes, shares)
            bookmarks: dict[int, Bookmark] = {}
            for index, length, marks in itertools.chain(*self._group.gather(news)):
                if lanes[index].length is None:
                    lanes[index] = lanes[index]._replace(length=length)
                if marks:
                    bookmarks[index] = Bookmark(*marks[0])
            if all(share <= lane.left for share, lane in zip(shares, lanes, strict=True)):
                after = [
                    Lane(
                        lane.taken + shares[index], lane.length, bookmarks.get(index, lane.bookmark)
                    )
                    for index, lane in enumerate(lanes)
                ]
                return _Step(size, samples, after)

    def _read(self, lanes: list[Lane], shares: list[int]) -> tuple[dict[int, Any], list[Any]]:
        """This rank's samples, and for each lane that it read the length and the last bookmark."""
        mine = Place(self._group.rank, self._group.size).rows_of(sum(shares))
        before, samples, news = sum(lane.taken for lane in lanes), dict[int, Any](), []
        starts = itertools.accumulate(shares, initial=0)
        for index, (lane, share, start) in enumerate(zip(lanes, shares, starts, strict=False)):
            if max(start, mine.start) >= min(start + share, mine.stop):
                continue
            buffer = self._buffers.get(index) or self._open(index, lanes)
            rows = enumerate(buffer.get(lane.taken, share, self._group.keep_alive), start)
            samples |= {before + row: sample for row, sample in rows if row in mine}
            marks = buffer.bookmarks_between(lane.taken, lane.taken + share)
            if marks or buffer.length != lane.length:
                news.append((index, buffer.length, marks[-1:]))
        return samples, news

    def _open(self, index: int, lanes: list[Lane]) -> Buffer:
        epoch, lane = self._state.counters.epoch, lanes[index]
        shards = self._stream.shards_in(index, len(lanes), self._split, epoch)
        share = -(-self._state.train.batch_size // len(lanes))
        task = Task(shards, self._split, epoch, lane.taken, lane.bookmark, _BOOKMARK_STEPS * share)
        self._buffers[index] = self._readers.open(index, task, share)
        return self._buffers[index]

    def take(self) -> Batch:
        counters, needs_data = self._state.counters, self._state.strategy.every_rank_trains
        samples = self._passes.pop(0)
        return self._collate(counters.step + 1, counters.epoch, samples, needs_data=needs_data)

    def fetch_ahead(self) -> None:
        """The next step's samples have been read already."""

    def commit(self) -> None:
        stream = self._stream
        stream.split, stream.lanes, stream.checked_ranks = (
            self._split,
            self._lanes,
            self._group.size,
        )

    def close(self) -> None:
        self._readers.close()
