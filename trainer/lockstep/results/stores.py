"""What a worker needs of the place that its files are copied to."""

from pathlib import Path
from typing import BinaryIO, Protocol

from lockstep.storage.version import Version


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
