"""Lets `torch.distributed.checkpoint` use a folder in an object store.

torch's own adapter makes the bucket if it cannot see it, which credentials that are limited to a
prefix may not do. It also renames, which in a store is a copy.
"""

import contextlib
import os
from collections.abc import Generator
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystemBase

from lockstep.storage.folder import Folder

Name = str | os.PathLike[str]
Storage = TypeVar("Storage", dcp.FileSystemWriter, dcp.FileSystemReader)


class _Objects(FileSystemBase):
    """An object appears whole or not at all, so a draft gets its final name at once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def create_stream(self, path: Name, mode: str) -> Generator[Any, None, None]:
        with self._folder.open(os.fspath(path).removesuffix(".tmp"), mode) as stream:
            yield stream

    def concat_path(self, path: Name, suffix: str) -> Name:
        return f"{path}/{suffix}"

    def init_path(self, path: Name) -> Name:
        return path

    def exists(self, path: Name) -> bool:
        """Asked only in order to remove what a write replaces anyway."""
        return False

    def rename(self, path: Name, new_path: Name) -> None:
        pass

    def mkdir(self, path: Name) -> None:
        pass

    def rm_file(self, path: Name) -> None:
        self._folder.remove_file(os.fspath(path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Name) -> bool:
        return True


def aimed_at(folder: Folder, path: str, storage: Storage) -> Storage:
    if folder.is_remote:
        storage.fs, storage.path = _Objects(folder), path  # type: ignore[assignment]
    return storage
