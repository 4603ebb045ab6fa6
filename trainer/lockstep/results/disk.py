"""The files of a results pod, within a limit on their total size."""

import contextlib
import os
import shutil
import threading
import uuid
from collections.abc import Iterable
from pathlib import Path

from lockstep.results.stores import TooLarge
from lockstep.storage.version import Version
from lockstep_api.results import DROPPED, UPLOADS


def version_of(path: Path) -> Version:
    status = path.stat()
    return Version(status.st_size, str(status.st_ctime_ns), str(status.st_mtime_ns))


class Disk:
    """Past the limit the oldest files give way, since a job writes its model last."""

    def __init__(self, root: Path, limit: int) -> None:
        self.root = root
        self._limit = limit
        self._lock = threading.Lock()
        shutil.rmtree(root / UPLOADS, ignore_errors=True)
        found = sorted(self.versions("").items(), key=lambda pair: pair[1].modified)
        self._sizes = {name: version.size for name, version in found}
        """The oldest first."""
        self._taken = sum(self._sizes.values())
        """With the uploads that are under way."""

    def versions(self, directory: str) -> dict[str, Version]:
        found = {}
        for parent, _, names in os.walk(self.root / directory):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[path.relative_to(self.root).as_posix()] = version_of(path)
        return found

    def check_size(self, name: str, size: int) -> None:
        if size > self._limit:
            with self._lock:
                self._drop(name)
            raise TooLarge

    def put(
        self, name: str, size: int, pieces: Iterable[bytes], written_at: float | None
    ) -> Version:
        self.check_size(name, size)
        draft = self.root / UPLOADS / uuid.uuid4().hex
        self._reserve(name, size)
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as stream:
                stream.writelines(pieces)
                stream.flush()
                os.fdatasync(stream.fileno())
            with self._lock:
                return self._keep(name, draft, written_at)
        finally:
            draft.unlink(missing_ok=True)
            with self._lock:
                self._taken -= size

    def remove(self, name: str) -> None:
        with self._lock:
            self._remove(name)

    def _reserve(self, name: str, size: int) -> None:
        """Frees the earlier content of that file first, and then the oldest files."""
        with self._lock:
            self._taken += size
            for old in [name, *self._sizes] if self._taken > self._limit else ():
                if self._taken > self._limit and self._sizes.get(old):
                    self._drop(old)

    def _keep(self, name: str, draft: Path, written_at: float | None) -> Version:
        path = self.root / name
        if written_at is not None:
            if path.is_file() and path.stat().st_mtime > written_at:
                return Version(0, "superseded")
            os.utime(draft, (written_at, written_at))
        self._unlink(f"{DROPPED}/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
        version = version_of(path)
        self._taken += version.size - self._sizes.pop(name, 0)
        self._sizes[name] = version.size
        return version

    def _drop(self, name: str) -> None:
        self._remove(name)
        (mark := self.root / DROPPED / name).parent.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def _remove(self, name: str) -> None:
        self._taken -= self._sizes.pop(name, 0)
        self._unlink(name)
        self._unlink(f"{DROPPED}/{name}")

    def _unlink(self, name: str) -> None:
        """With the folders that this leaves empty, since a file may take the name of one."""
        with contextlib.suppress(OSError):
            (self.root / name).unlink()
            for parent in Path(name).parents[:-1]:
                (self.root / parent).rmdir()
