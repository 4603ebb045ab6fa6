"""The few file operations that a run needs, the same for a path and for an object store."""

import contextlib
import functools
import io
import math
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec

from lockstep.storage import multipart, object_stores
from lockstep.storage.multipart import Progress, Source, ignore_progress
from lockstep.storage.version import Version
from lockstep_api.stores import scheme_of

_MAX_UNSYNCED_BYTES = 256 * 2**20


class Folder:
    """A run's folder. Names are relative to it."""

    def __init__(
        self,
        location: str,
        *,
        retries: bool = False,
        buffer_bytes: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`retries` leaves a store's library its own, for a caller that does not try again.
        `buffer_bytes` says how much memory an upload or a download may take."""
        self.is_remote = scheme_of(location) is not None
        self._retries = retries
        self._buffer_bytes = buffer_bytes
        self.location = location.rstrip("/") if self.is_remote else os.path.abspath(location)

    @functools.cached_property
    def _fs(self) -> Any:
        if self.is_remote:
            return object_stores.connect(self.location, retries=self._retries)
        return fsspec.filesystem("file")

    def url(self, name: str) -> str:
        return f"{self.location}/{name}"

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self.url(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        """Durable when it returns, and never seen in part."""
        if self.is_remote:
            self._fs.pipe_file(self.url(name), data)
        else:
            self._write_locally(name, io.BytesIO(data), ignore_progress, math.inf)

    def upload(
        self, name: str, source: Source, size: int, on_progress: Progress = ignore_progress
    ) -> None:
        """As `write`, for what is too large to hold twice."""
        memory = self._buffer_bytes() if size > multipart.PART_BYTES else math.inf
        if self.is_remote:
            multipart.upload(self._fs, self.url(name), source, size, memory, on_progress)
        else:
            self._write_locally(name, source, on_progress, min(memory, _MAX_UNSYNCED_BYTES))

    def read_pieces(self, name: str) -> Iterator[bytes]:
        """In order. Raises OSError if the file is replaced meanwhile."""
        before = self.version(name)
        memory = self._buffer_bytes() if before.size > multipart.PART_BYTES else math.inf
        yield from multipart.download(self._fs, self.url(name), before.size, memory)
        if before.size > multipart.PART_BYTES and self.version(name) != before:
            raise OSError(f"{self.url(name)} was replaced while it was read: try again")

    def download(self, name: str, target: Path) -> None:
        with target.open("wb") as stream:
            stream.writelines(self.read_pieces(name))

    def _write_locally(
        self, name: str, source: Source, on_progress: Progress, max_unsynced: float
    ) -> None:
        """Syncs as it goes, since unwritten pages count against the pod's memory."""
        path = Path(self.url(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
        try:
            with draft.open("wb") as stream:
                synced = 0
                while piece := source.read(multipart.PART_BYTES):
                    stream.write(piece)
                    on_progress(multipart.seconds_for(stream.tell() - synced))
                    if stream.tell() - synced >= max_unsynced:
                        os.fsync(stream.fileno())
                        synced = stream.tell()
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.sync(path.parent)

    def sync(self, directory: Path) -> None:
        if not self.is_remote:
            descriptor = os.open(directory, os.O_RDONLY)
            with contextlib.suppress(OSError):  # some network file systems cannot
                os.fsync(descriptor)
            os.close(descriptor)

    def names(self, directory: str = "") -> list[str]:
        try:
            paths = self._fs.ls(self.url(directory), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def files(self, name: str = "") -> list[str]:
        """That file, or all that are in that folder at any depth."""
        return list(self.versions(name))

    def versions(self, directory: str) -> dict[str, Version]:
        """Of the same files as `files`."""
        root = self._fs._strip_protocol(self.location).rstrip("/")
        paths = self._fs.find(self.url(directory).rstrip("/"), detail=True)
        return {
            # For the path of a file, fsspec gives no details.
            path.removeprefix(f"{root}/"): Version.of(info or self._fs.info(path))
            for path, info in paths.items()
            if not path.endswith("/")
        }

    def version(self, name: str) -> Version:
        return Version.of(self._fs.info(self.url(name)))

    def size(self, name: str) -> int | None:
        try:
            return int(self._fs.size(self.url(name)))
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        return bool(self._fs.exists(self.url(name)))

    def remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self.url(name))

    def remove(self, name: str, before_each: Callable[[], None] = lambda: None) -> None:
        """By listing, since `rm` would take brackets and stars in a user's path for a pattern."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_remote and os.path.isdir(self.url(name)):
                for child in self.names(name):
                    self.remove(f"{name}/{child}", before_each)
                os.rmdir(self.url(name))
                return
            for path in self._fs.find(self.url(name)):
                before_each()
                self._fs.rm_file(path)
