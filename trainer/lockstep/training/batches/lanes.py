"""Keeps a lane's next samples at hand. Its reader runs in this process, or in a loader process."""

import collections
import itertools
import multiprocessing
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from lockstep.notices import warn
from lockstep.training.batches.loader import obey_only_the_rank
from lockstep.training.sources.reader import Bookmark, Chunk, Reader, Source, Task

# Chunks that a loader process reads ahead.
_AHEAD = 2

# In a loader process.
_source: Source
_readers: dict[int, Reader] = {}


def _begin_process(source: Source) -> None:
    global _source
    _source = source
    obey_only_the_rank()


def _read_in_process(lane: int, task: Task | None, count: int) -> bytes:
    if task:
        _readers[lane] = Reader(_source, task)
    # Here, since torch would send each tensor through a file of its own.
    return pickle.dumps(_readers[lane].read(count))


class Readers:
    """Opens lanes. With loader workers, a lane stays with one process."""

    def __init__(self, source: Source, workers: int) -> None:
        self._source, context = source, multiprocessing.get_context()
        self._pools = [
            ProcessPoolExecutor(1, context, _begin_process, (source,)) for _ in range(workers)
        ]

    def open(self, lane: int, task: Task, chunk_size: int) -> "Buffer":
        if not self._pools:
            reader = Reader(self._source, task)
            return Buffer(task.first, reader.read)
        pool = self._pools[lane % len(self._pools)]
        ahead: collections.deque[Future[bytes]] = collections.deque(
            pool.submit(_read_in_process, lane, None if number else task, chunk_size)
            for number in range(_AHEAD)
        )

        def read(_: int) -> Chunk:
            ahead.append(pool.submit(_read_in_process, lane, None, chunk_size))
            chunk: Chunk = pickle.loads(ahead.popleft().result())
            return chunk

        return Buffer(task.first, read)

    def close(self) -> None:
        for pool in self._pools:
            processes = list((pool._processes or {}).values())
            pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.kill()  # it may be blocked in a read


class Buffer:
    """The samples of one lane that have been read and may still be asked for."""

    def __init__(self, first: int, read: Callable[[int], Chunk]) -> None:
        self._first, self._read = first, read
        self._samples: collections.deque[Any] = collections.deque()
        self._bookmarks: list[Bookmark] = []
        self.length: int | None = None

    def get(self, start: int, count: int, keep_alive: Callable[[], None]) -> list[Any]:
        """Fewer at the lane's end. `start` never goes back."""
        while True:
            for _ in range(min(start - self._first, len(self._samples))):
                self._samples.popleft()
                self._first += 1
            missing = start + count - self._first - len(self._samples)
            if missing <= 0 or self.length is not None:
                return list(itertools.islice(self._samples, count))
            chunk = self._read(min(missing, count))
            self._samples += chunk.samples
            self._bookmarks += chunk.bookmarks
            self.length = chunk.length
            for warning in chunk.warnings:
                warn(warning)
            keep_alive()

    def bookmarks_between(self, start: int, stop: int) -> list[Bookmark]:
        self._bookmarks = [one for one in self._bookmarks if one.offset >= start]
        return [one for one in self._bookmarks if one.offset < stop]
