"""The job's own storage, as the place that a worker's files are copied to."""

import contextlib
from pathlib import Path
from typing import BinaryIO

from lockstep.storage.folder import Folder
from lockstep.storage.version import Version


class FolderStore(Folder):
    """A `Store` on a claim or in a bucket."""

    def put(self, name: str, source: BinaryIO, size: int, written_at: float | None) -> Version:
        self.upload(name, source, size)
        return self.version(name)

    def remove_file(self, name: str) -> None:
        """With the folders that this leaves empty, as in an object store."""
        super().remove_file(name)
        with contextlib.suppress(OSError):
            for parent in () if self.is_remote else Path(name).parents[:-2]:
                Path(self.url(str(parent))).rmdir()
