"""Reads a list of shards in order, from their start or from a bookmark."""

import base64
import dataclasses
import io
import pickle
import time
import zlib
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.state import fingerprint, packing
from lockstep.tracking.generators import Generators
from lockstep.training import seeds
from lockstep.training.sources.shards import OpenShard, Shards, Split

# A read returns after this long with what it has, so that a long skip is not taken for a hang.
_READ_SECONDS = 0.2
_END = object()

NOT_REPEATABLE = (
    "Recipe.{} gives other samples when it is read again, so samples may be lost or repeated:"
    " seed its shuffles and generators, and open its files in __iter__"
)
_CANNOT_SEEK = (
    "the state dict of Recipe.{} {}, so a recovery reads the current shard again from its start"
)


class Bookmark(NamedTuple):
    """A sample from which reading can go on. Offsets count over all of a reader's shards."""

    shard: int
    """Its place in the reader's list."""
    shard_offset: int
    offset: int
    checksum: int
    state: str
    """The source's state dict from just before that sample, in base64. Empty: it cannot seek."""


class Task(NamedTuple):
    """What a reader is to read."""

    shards: list[int]
    split: Split
    epoch: int
    first: int = 0
    """The offset of the first sample that is wanted."""
    bookmark: Bookmark | None = None
    """One before `first`."""
    bookmark_every: int = 0
    is_probe: bool = False
    """All shards then get the same random numbers, so that only their samples set them apart."""


class Chunk(NamedTuple):
    """The next samples of a reader."""

    samples: list[Any]
    bookmarks: list[Bookmark]
    length: int | None
    """Set once the last shard has ended: the samples in all of them."""
    warnings: list[str]


class Source(NamedTuple):
    """A stream, and what makes its random numbers repeatable."""

    shards: Shards
    seed: int
    generators: Generators


class Reader:
    """It gives the same samples in any process: each is read under a seed of its own."""

    def __init__(self, source: Source, task: Task) -> None:
        self._source, self._task = source, task
        self._kept: dict[str, Any] = {}
        self._bookmarks: list[Bookmark] = []
        self._warnings: list[str] = []
        self._length: int | None = None
        self._can_seek: bool | None = None
        self._items = self._read_shards()

    def read(self, count: int) -> Chunk:
        samples, until = [], time.monotonic() + _READ_SECONDS
        with self._source.shards.reading(self._task.shards[0], self._task.split, self._kept):
            for offset, sample in self._items:
                if offset >= self._task.first:
                    samples.append(sample)
                if len(samples) == count or time.monotonic() > until:
                    break
        chunk = Chunk(samples, self._bookmarks, self._length, self._warnings)
        self._bookmarks, self._warnings = [], []
        return chunk

    def _read_shards(self) -> Iterator[tuple[int, Any]]:
        bookmark, name = self._task.bookmark, self._source.shards.name
        first, offset = (bookmark.shard, bookmark.shard_offset) if bookmark else (0, 0)
        for shard in range(first, len(self._task.shards)):
            try:
                offset = yield from self._read_shard(shard, offset, bookmark)
            except Exception as error:
                error.add_note(f"while reading shard {self._task.shards[shard]} of Recipe.{name}")
                raise
            bookmark = None
        self._length = offset

    def _read_shard(
        self, shard: int, start: int, resume: Bookmark | None
    ) -> Generator[tuple[int, Any], None, int]:
        """Returns the offset at which it ends."""
        task, name, every = self._task, self._source.shards.name, self._task.bookmark_every
        state, offset = None, start
        if resume and resume.state:
            state, offset = _decode(resume.state), resume.offset
        number = task.shards[shard]
        seed = seeds.derive(
            self._source.seed, seeds.STREAM, task.epoch, 0 if task.is_probe else number
        )
        opened = self._open(number, seed, state)
        while True:
            marks = every and offset >= task.first and (offset == start or offset % every == 0)
            before = self._state_of(opened) if marks and offset > start else ""
            self._seed(seed, offset - start)
            sample = next(opened.samples, _END)
            if resume and (offset == resume.offset or sample is _END):
                if sample is _END or checksum(sample) != resume.checksum:
                    if resume.state:
                        self._can_seek = False
                        self._warnings.append(
                            _CANNOT_SEEK.format(name, "resumes at another sample")
                        )
                        return (
                            yield from self._read_shard(shard, start, resume._replace(state=""))
                        )
                    self._warnings.append(NOT_REPEATABLE.format(name))
                resume = None
            if sample is _END:
                return offset
            if marks:
                self._bookmarks.append(Bookmark(shard, start, offset, checksum(sample), before))
            yield offset, sample
            offset += 1

    def _open(self, number: int, seed: int, state: Any) -> OpenShard:
        # A data set may shuffle its files and then take its share, so all shards start alike.
        self._source.generators.seed(self._source.seed, seeds.STREAM, self._task.epoch)
        seeds.seed_host(seed)
        return self._source.shards.open(number, self._task.epoch, seed, state)

    def _seed(self, seed: int, index: int) -> None:
        seeds.seed_host(seeds.derive(seed, index))
        if index:
            self._source.generators.seed(seed, index)

    def _state_of(self, opened: OpenShard) -> str:
        if opened.state is None or self._can_seek is False:
            return ""
        state = opened.state()
        try:
            text = base64.b64encode(packing.to_bytes(state)).decode()
            if not self._can_seek:
                _decode(text)
        except (pickle.PickleError, TypeError, AttributeError):
            holds = "holds more than tensors, numbers, strings, lists and dicts"
            self._warnings.append(_CANNOT_SEEK.format(self._source.shards.name, holds))
            text = ""
        self._can_seek = bool(text)
        return text


def _decode(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)


def checksum(sample: Any) -> int:
    """Of the tensors, arrays and plain values in it. Other objects count by their type."""
    total = 0
    for _, leaf in fingerprint.leaves(
        vars(sample) if dataclasses.is_dataclass(sample) and hasattr(sample, "__dict__") else sample
    ):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            leaf = leaf.tobytes()
        elif isinstance(leaf, torch.Tensor):
            leaf = fingerprint.of_tensors([leaf])
        elif not isinstance(leaf, bytes | str | int | float | list | tuple | np.generic):
            leaf = type(leaf).__name__
        total = zlib.crc32(leaf if isinstance(leaf, bytes) else ascii(leaf).encode(), total)
    return total


def first_samples(source: Source, task: Task, count: int = 1) -> list[Any]:
    reader, samples = Reader(source, task), list[Any]()
    while len(samples) < count:
        samples += (chunk := reader.read(count - len(samples))).samples
        if chunk.length is not None:
            break
    return samples
