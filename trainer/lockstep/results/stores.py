"""The places that a worker's files are copied to."""

import contextlib
from pathlib import Path
from typing import BinaryIO, Protocol

from lockstep.storage.folder import Folder, Version


class TooLarge(Exception):
    """The store will never have room for this file."""


class Store(Protocol):
    """Names are relative to the run's folder. A file is never seen in part."""

    def versions(self, directory: str) -> dict[str, Version]:
        """Of the files in that folder, at any depth."""

    def put(self, name: str, source: BinaryIO, size: int, written_at: float | None) -> Version:
        """With `written_at`, the store may keep a file of that name that was written later."""

    def download(self, name: str, target: Path) -> None: ...
    def remove_file(self, name: str) -> None: ...


class FolderStore(Folder):
    """The job's own storage."""

    def put(self, name: str, source: BinaryIO, size: int, written_at: float | None) -> Version:
        self.upload(name, source)
        return self.version(name)

    def remove_file(self, name: str) -> None:
        """With the folders that this leaves empty, as in an object store."""
        super().remove_file(name)
        with contextlib.suppress(OSError):
            for parent in () if self.is_remote else Path(name).parents[:-2]:
                Path(self.url(str(parent))).rmdir()
