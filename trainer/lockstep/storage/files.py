"""The files of a run that are replaced whole: `run.json`, `best.pt` and the results."""

import io
import threading

from lockstep.protocol.shared_file import SharedFile
from lockstep.storage import record
from lockstep.storage.folder import Folder
from lockstep.storage.multipart import Progress

BEST, MODEL, RESULT = "best.pt", "model.pt", "result.json"
DIVERGED = "diverged.pt"
"""In place of `model.pt`, which nobody should take for a trained model then."""

Content = bytes | SharedFile


def _size(data: Content) -> int:
    return len(data) if isinstance(data, bytes) else data.size


class Files:
    """Keeps each file's last content, so that one that is removed can be written again."""

    def __init__(self, folder: Folder, *, is_script: bool) -> None:
        """A script's own file of the same name is never replaced or removed."""
        self._folder = folder
        self._is_script = is_script
        self._lock = threading.Lock()
        self._contents: dict[str, Content] = {}
        self._unwritten: dict[str, Content] = {}

    def add(self, name: str, data: Content) -> None:
        with self._lock:
            self._contents[name] = self._unwritten[name] = data

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def _is_foreign(self, name: str) -> bool:
        return self._is_script and record.is_foreign(self._folder, name)

    def _forget(self, name: str) -> None:
        with self._lock:
            self._contents.pop(name, None)
            self._unwritten.pop(name, None)

    def remove_result(self) -> None:
        """The run is not finished after all."""
        if RESULT not in self._unwritten:
            self._forget(RESULT)
        if not self._is_foreign(RESULT):
            self._folder.remove(RESULT)

    def restore_damaged(self) -> list[str]:
        """Queues those that are gone or have another size. On the thread that calls `write`."""
        with self._lock:
            written = {n: data for n, data in self._contents.items() if n not in self._unwritten}
        changed = [name for name, data in written.items() if self._folder.size(name) != _size(data)]
        damaged = [name for name in changed if not self._is_foreign(name)]
        with self._lock:
            self._unwritten |= {name: self._contents[name] for name in changed}
        return damaged

    def write(self, on_progress: Progress) -> None:
        with self._lock:
            files = list(self._unwritten.items())
        for name, data in files:
            if name == record.FILE:
                self.remove_result()
            if self._is_foreign(name):
                self._forget(name)
                continue
            source = io.BytesIO(data) if isinstance(data, bytes) else data.open()
            self._folder.upload(name, source, _size(data), on_progress)
            with self._lock:
                if self._unwritten.get(name) is data:
                    del self._unwritten[name]
