"""Cuts a large copy into pieces, and spreads those over threads.

A piece bounds the memory that a copy takes on its way, and the time between two signs of progress.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

PIECE_BYTES = 8 * 2**20
MAX_THREADS = 8


class Piece(NamedTuple):
    """Memories that lie one after another in a file, from that offset on."""

    offset: int
    memories: list[memoryview]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.memories))


def split(offset: int, memories: Sequence[memoryview]) -> list[Piece]:
    pieces: list[Piece] = []
    room = 0
    for memory in memories:
        while memory:
            if not room:
                pieces.append(Piece(offset, []))
                room = PIECE_BYTES
            pieces[-1].memories.append(part := memory[:room])
            memory = memory[room:]
            offset += len(part)
            room -= len(part)
    return pieces


def ranges(nbytes: int) -> list[tuple[int, int]]:
    """The offset and the length of each piece of a file."""
    return [(start, min(PIECE_BYTES, nbytes - start)) for start in range(0, nbytes, PIECE_BYTES)]


def threads_for(pieces: int) -> int:
    """No more than there are cores, and none for which there is hardly any work."""
    return max(min(MAX_THREADS, os.cpu_count() or 1, pieces // 2), 1)


def in_parallel(work: Callable[[Item], None], items: Iterable[Item], threads: int) -> None:
    """Takes the items in order, and raises the first error once all threads have stopped.

    It is no ThreadPoolExecutor, which refuses work while a script exits and hands its state over.
    """
    remaining = iter(items)
    taking = threading.Lock()
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            while not errors:
                with taking:
                    item = next(remaining)
                work(item)
        except StopIteration:
            pass
        except BaseException as error:
            errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # no thread may start, so this one does it all
        for _ in range(threads - 1):
            (helper := threading.Thread(target=serve, daemon=True)).start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or a cycle through its traceback would keep the copy's memory
