"""A snapshot's container: named files one after another, and then a table of them.

The files are those of a checkpoint's folder. So an agent can hold, send, upload and download a
state without reading a tensor.
"""

import contextlib
import ctypes
import io
import json
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

Fill = Callable[[int, Sequence[memoryview]], None]
"""Fills the memories, one after another, with a file's bytes from that offset on."""

_LENGTH_BYTES = 8
_MAX_VECTORS = 1024  # IOV_MAX
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_LIBC = ctypes.CDLL(None, use_errno=True)


class SharedFile:
    """A file with no name that processes share. It is closed once nothing refers to it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: mmap.mmap | None = None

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
    def on_disk(cls) -> "SharedFile":
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def fill(self, offset: int, memories: Sequence[memoryview]) -> None:
        for memory in memories:
            while memory:
                if not (count := os.preadv(self.descriptor, [memory], offset)):
                    raise EOFError("the file is incomplete")
                offset += count
                memory = memory[count:]

    def write(self, offset: int, memories: Sequence[memoryview]) -> int:
        """Returns the offset after them. It takes few calls, since each must win the GIL back."""
        left = [memory for memory in memories if memory]
        while left:
            count = os.pwritev(self.descriptor, left[:_MAX_VECTORS], offset)
            offset += count
            while left and count >= len(left[0]):
                count -= len(left.pop(0))
            if count:
                left[0] = left[0][count:]
        return offset

    def mapped(self, nbytes: int) -> memoryview:
        """Gives the file that size, and returns its memory. The mapping is kept for the next call,
        since faulting its pages in costs as much as a copy."""
        if self._mapping is None or len(self._mapping) < nbytes:
            os.ftruncate(self.descriptor, room := nbytes + nbytes // 64)
            self._mapping = mmap.mmap(self.descriptor, room)
        os.ftruncate(self.descriptor, nbytes)
        return memoryview(self._mapping)[:nbytes]

    def open(self) -> BinaryIO:
        return open_range(self.fill, self.size)


class Appender:
    """A stream that writes to a `SharedFile` from its start, as `torch.save` wants one."""

    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self.end = 0

    def write(self, data: Any) -> int:
        memory = memoryview(data).cast("B")
        self.write_all([memory])
        return len(memory)

    def write_all(self, memories: Sequence[memoryview]) -> None:
        self.end = self.file.write(self.end, memories)

    def flush(self) -> None:
        """Nothing is buffered."""


class ArchiveWriter(Appender):
    """Overwrites a file with an archive. Memory that the file has already is much faster."""

    def __init__(self, file: SharedFile) -> None:
        super().__init__(file)
        self._table: dict[str, tuple[int, int]] = {}

    @contextlib.contextmanager
    def entry(self, name: str) -> Iterator[None]:
        """What is written in here becomes the file of that name."""
        start = self.end
        yield
        self._table[name] = start, self.end - start

    def finish(self) -> int:
        """Returns the archive's size."""
        table = json.dumps(self._table).encode()
        self.write(table + len(table).to_bytes(_LENGTH_BYTES, "little"))
        os.ftruncate(self.file.descriptor, self.end)
        return self.end


class Archive:
    """Reads an archive, whether it is in this process or at an agent."""

    def __init__(self, fill: Fill, nbytes: int) -> None:
        self._fill = fill
        end = nbytes - _LENGTH_BYTES
        length = int.from_bytes(read_bytes(fill, end, _LENGTH_BYTES), "little")
        self._table: dict[str, list[int]] = json.loads(read_bytes(fill, end - length, length))

    @classmethod
    def of(cls, file: SharedFile) -> "Archive":
        return cls(file.fill, file.size)

    @property
    def sizes(self) -> dict[str, int]:
        """Of its files, by name."""
        return {name: size for name, (_, size) in self._table.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def filler(self, name: str) -> Fill:
        start, size = self._table[name]

        def fill(offset: int, memories: Sequence[memoryview]) -> None:
            if offset + sum(map(len, memories)) > size:
                raise EOFError(f"{name} is incomplete")
            self._fill(start + offset, memories)

        return fill

    def open(self, name: str) -> BinaryIO:
        return open_range(self.filler(name), self._table[name][1])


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
