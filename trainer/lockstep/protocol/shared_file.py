"""A file with no name that a rank and its agent share: in memory, or on the pod's disk."""

import ctypes
import fcntl
import functools
import io
import mmap
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from lockstep.protocol import pieces
from lockstep.protocol.pieces import Piece

Fill = Callable[[int, Sequence[memoryview]], None]
"""Fills the memories, one after another, with a file's bytes from that offset on."""
Progress = Callable[[], None]
"""Is called whenever some bytes have moved."""

SMALL_BYTES = 2**20
"""A file of this size is not worth a thought about where it lives, or who frees it."""

_MAX_VECTORS = 1024  # IOV_MAX
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_GET_SEALS = 1034  # F_GET_SEALS
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which an older kernel refuses harmlessly
_LIBC = ctypes.CDLL(None, use_errno=True)


def ignore_progress() -> None:
    pass


class SharedFile:
    """It is closed once nothing refers to it."""

    _close: Callable[[int], None] = staticmethod(os.close)

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._unsynced = 0

    @classmethod
    def in_memory(cls) -> "SharedFile":
        """Unlike one in /dev/shm it has no size limit of its own, and cannot outlive its users."""
        if sys.platform != "linux":
            return cls.on_disk()
        # Conda's builds of Python have no `os.memfd_create`.
        if (descriptor := _LIBC.memfd_create(b"lockstep", _CLOSE_ON_EXEC)) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        return cls(descriptor)

    @classmethod
    def on_disk(cls, folder: str | None = None) -> "SharedFile":
        with tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()))

    @classmethod
    def close_in_background(cls) -> None:
        """From now on, in this process. Freeing a file takes 0.2 s for each gigabyte, and the last
        reference to one can go anywhere, such as on an event loop."""
        closing = queue.SimpleQueue[int]()  # the one queue that `__del__` may use

        def serve() -> None:
            while True:
                os.close(closing.get())

        def close(descriptor: int) -> None:
            is_large = os.fstat(descriptor).st_size > SMALL_BYTES
            closing.put(descriptor) if is_large else os.close(descriptor)

        threading.Thread(target=serve, name="closing", daemon=True).start()
        cls._close = staticmethod(close)

    def __del__(self) -> None:
        self._close(self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def resize(self, nbytes: int) -> None:
        os.ftruncate(self.descriptor, nbytes)

    @property
    def unwritten_bytes(self) -> int:
        """What it will yet take, since a new size takes nothing by itself."""
        status = os.fstat(self.descriptor)
        return max(status.st_size - 512 * status.st_blocks, 0)

    @functools.cached_property
    def is_spilled(self) -> bool:
        """Whether it is on a disk, on a system that could have it in memory."""
        if sys.platform != "linux":
            return False
        try:
            fcntl.fcntl(self.descriptor, _GET_SEALS)  # which only files in memory have
        except OSError:
            return True
        return False

    def is_reusable_for(self, nbytes: int) -> bool:
        """Memory that a file has already is three times as fast as new. A spilled one is not used
        again, since there may be room in memory by now."""
        return not self.is_spilled and nbytes <= self.size + self.size // 64 + SMALL_BYTES

    # Reading.

    def fill(
        self, offset: int, memories: Sequence[memoryview], on_progress: Progress = ignore_progress
    ) -> None:
        def read(piece: Piece) -> None:
            position = piece.offset
            for memory in piece.memories:
                while memory:
                    if not (count := os.preadv(self.descriptor, [memory], position)):
                        raise EOFError("the file is incomplete")
                    position += count
                    memory = memory[count:]
            on_progress()

        parts = pieces.split(offset, memories)
        pieces.in_parallel(read, parts, pieces.threads_for(len(parts)))

    def open(self) -> BinaryIO:
        return open_range(self.fill, self.size)

    # Writing.

    def write(
        self, offset: int, memories: Sequence[memoryview], on_progress: Progress = ignore_progress
    ) -> int:
        """Returns the offset after them. Threads write through mappings, since the kernel lets
        only one `write` into a file at a time."""
        parts = pieces.split(offset, memories)
        end = offset + sum(map(len, memories))
        has_addresses = not any(memory.readonly for memory in memories)
        threads = pieces.threads_for(len(parts)) if has_addresses and not self.is_spilled else 1
        if threads > 1 and self.size < end:
            self.resize(end)

        def write(piece: Piece) -> None:
            self._copy_in(piece) if threads > 1 else self._write(piece)
            on_progress()

        pieces.in_parallel(write, parts, threads)
        return end

    def receive(self, offset: int, count: int, read_into: Callable[[memoryview], None]) -> None:
        """Has a piece within the file's size filled. In memory that takes no further copy."""
        if not self.is_spilled:
            read_into(self._mapped(offset, count))
            return
        read_into(buffer := memoryview(bytearray(count)))  # a full disk would crash a mapping
        self._write(Piece(offset, [buffer]))

    def populate(self, on_progress: Progress) -> None:
        """Takes its memory now, so that the first write is as fast as a later one."""
        for offset, count in () if self.is_spilled else pieces.ranges(self.size):
            self._mapped(offset, count)
            on_progress()

    def _write(self, piece: Piece) -> None:
        """It takes few calls, since each must win the GIL back."""
        offset, left = piece.offset, list(piece.memories)
        while left:
            count = os.pwritev(self.descriptor, left[:_MAX_VECTORS], offset)
            offset += count
            while left and count >= len(left[0]):
                count -= len(left.pop(0))
            if count:
                left[0] = left[0][count:]
        self._unsynced += piece.nbytes
        if self._unsynced >= 4 * pieces.PIECE_BYTES and self.is_spilled:
            self._unsynced = 0
            os.fsync(self.descriptor)  # the kernel can free only pages that are on the disk

    def _copy_in(self, piece: Piece) -> None:
        window = self._mapped(piece.offset, piece.nbytes)
        target = _address_of(window)
        for memory in piece.memories:
            ctypes.memmove(target, _address_of(memory), len(memory))
            target += len(memory)

    def _mapped(self, offset: int, count: int) -> memoryview:
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        window = memoryview(mmap.mmap(self.descriptor, skipped + count, offset=offset - skipped))
        start, length = ctypes.c_void_p(_address_of(window)), ctypes.c_size_t(len(window))
        _LIBC.madvise(start, length, _POPULATE_WRITE)  # one call in place of a fault for each page
        return window[skipped:]


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Appender:
    """A stream that writes to a `SharedFile` from its start, as `torch.save` wants one."""

    def __init__(self, file: SharedFile, on_progress: Progress = ignore_progress) -> None:
        self.file = file
        self.end = 0
        self._on_progress = on_progress

    def write(self, data: Any) -> int:
        memory = memoryview(data).cast("B")
        self.write_all([memory])
        return len(memory)

    def write_all(self, memories: Sequence[memoryview]) -> None:
        self.end = self.file.write(self.end, memories, self._on_progress)

    def flush(self) -> None:
        """Nothing is buffered."""

    def finish(self) -> int:
        """Cuts off what the file has beyond, and returns its size."""
        self.file.resize(self.end)
        return self.end


def read_bytes(fill: Fill, offset: int, count: int) -> bytes:
    data = bytearray(count)
    fill(offset, [memoryview(data)])
    return bytes(data)


def open_range(fill: Fill, size: int) -> BinaryIO:
    """A stream with a position of its own, so that any number can read one file."""
    return io.BufferedReader(_Range(fill, size))


class _Range(io.RawIOBase):
    def __init__(self, fill: Fill, size: int) -> None:
        self._fill = fill
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        memory = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        self._fill(self._position, [memory])
        self._position += len(memory)
        return len(memory)
