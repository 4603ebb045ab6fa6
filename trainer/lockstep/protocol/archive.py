"""A snapshot's container: named files one after another, and then a table of them.

The files are those of a checkpoint's folder. So an agent can hold, send, upload and download a
state without reading a tensor.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from lockstep.protocol.shared_file import (
    Appender,
    Fill,
    Progress,
    SharedFile,
    ignore_progress,
    open_range,
    read_bytes,
)

_LENGTH_BYTES = 8


class ArchiveWriter(Appender):
    """Overwrites a file with an archive."""

    def __init__(self, file: SharedFile, on_progress: Progress = ignore_progress) -> None:
        super().__init__(file, on_progress)
        self._table: dict[str, tuple[int, int]] = {}

    @contextlib.contextmanager
    def entry(self, name: str) -> Iterator[None]:
        """What is written in here becomes the file of that name."""
        start = self.end
        yield
        self._table[name] = start, self.end - start

    def finish(self) -> int:
        table = json.dumps(self._table).encode()
        self.write(table + len(table).to_bytes(_LENGTH_BYTES, "little"))
        return super().finish()


class Archive:
    """Reads an archive, whether it is in this process or at an agent."""

    def __init__(self, fill: Fill, nbytes: int) -> None:
        self._fill = fill
        end = nbytes - _LENGTH_BYTES
        length = int.from_bytes(read_bytes(fill, end, _LENGTH_BYTES), "little")
        self._table: dict[str, list[int]] = json.loads(read_bytes(fill, end - length, length))

    @classmethod
    def of(cls, file: SharedFile, on_progress: Progress = ignore_progress) -> "Archive":
        return cls(functools.partial(file.fill, on_progress=on_progress), file.size)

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
