"""The files of a run that are replaced whole: `run.json`, `best.pt` and the results."""

import os
import threading
from collections.abc import Callable
from typing import BinaryIO

from lockstep.storage import record
from lockstep.storage.folder import Folder

BEST, MODEL, RESULT = "best.pt", "model.pt", "result.json"
DIVERGED = "diverged.pt"
"""In place of `model.pt`, which nobody should take for a trained model then."""

Content = bytes | BinaryIO
"""A file on disk, for a model that does not fit in memory."""


def _size(data: Content) -> int:
    return len(data) if isinstance(data, bytes) else os.fstat(data.fileno()).st_size


class Files:
    """Keeps each file's last content, so that one that is removed can be written again."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._contents: dict[str, Content] = {}
        self._unwritten: dict[str, Content] = {}

    def add(self, name: str, data: Content) -> None:
        with self._lock:
            self._contents[name] = self._unwritten[name] = data

    def is_unwritten(self, name: str) -> bool:
        return name in self._unwritten

    def restore_damaged(self) -> list[str]:
        """Queues those that are gone or have another size. On the thread that calls `write`."""
        with self._lock:
            written = {n: data for n, data in self._contents.items() if n not in self._unwritten}
        damaged = [name for name, data in written.items() if self._folder.size(name) != _size(data)]
        with self._lock:
            self._unwritten |= {name: self._contents[name] for name in damaged}
        return damaged

    def write(self, before_each: Callable[[int], None]) -> None:
        with self._lock:
            files = list(self._unwritten.items())
        for name, data in files:
            before_each(_size(data))
            if name == record.FILE:
                self._folder.remove(RESULT)  # the run is no longer finished
            if isinstance(data, bytes):
                self._folder.write(name, data)
            else:
                data.seek(0)
                self._folder.upload(name, data)
            with self._lock:
                if self._unwritten[name] is data:
                    del self._unwritten[name]
