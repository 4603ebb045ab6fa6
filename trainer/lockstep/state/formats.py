"""Opens a state in any format that a release has stored. Only `snapshot` is still written."""

import contextlib
import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.errors import Damaged, TransferFailed
from lockstep.protocol.archive import Archive
from lockstep.protocol.checkpoint_files import (
    CHUNKS,
    MANIFEST,
    SCRIPT_SHARD,
    SCRIPT_STATE,
    SKELETON,
)
from lockstep.protocol.shared_file import read_bytes
from lockstep.state import packing
from lockstep.state.placement import on_host
from lockstep.state.snapshot import LENGTH_BYTES, Only, Reader, Tree, everything


class Stored(Protocol):
    """A state, or a part of one, whose tensors have not been read yet."""

    outline: Tree

    def read(self, only: Only = ..., allocate: packing.Visit = ...) -> Tree: ...


def open_state(archive: Archive) -> Stored:
    if CHUNKS in archive:
        return Reader.open(archive.filler(CHUNKS))
    if SCRIPT_SHARD in archive:
        return _sharded_script(archive)
    return _Script(archive) if SCRIPT_STATE in archive else _Recipe(archive)


def _sharded_script(archive: Archive) -> Reader:
    """Format 2. Its skeleton holds a table of the tensors, which are numbered in their order."""
    fill = archive.filler(SCRIPT_SHARD)
    length = int.from_bytes(read_bytes(fill, 0, LENGTH_BYTES), "big")
    packed = packing.from_bytes(read_bytes(fill, LENGTH_BYTES, length))
    chunks, beginnings = [], [0]
    for number, size, dtype in json.loads(packed["table"]):
        if number == len(beginnings) - 1:
            beginnings.append(beginnings[-1] + math.prod(size) * getattr(torch, dtype).itemsize)
        chunks.append({"size": size, "dtype": dtype, "begins": beginnings[number]})
    outline = {k: v for k, v in packed["outline"].items() if k not in ("atStep", "copiesState")}
    return Reader(fill, outline, chunks, LENGTH_BYTES + length)


class _Script:
    """Format 2: one `torch.save`."""

    def __init__(self, archive: Archive) -> None:
        self.outline: Tree = torch.load(archive.open(SCRIPT_STATE), "cpu", weights_only=True)

    def read(self, only: Only = everything, allocate: packing.Visit = on_host) -> Tree:
        return dict(self.outline)


class _Recipe:
    """Formats 1 and 2: `torch.distributed.checkpoint`'s files, with a skeleton beside them."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._checksums = json.load(archive.open(MANIFEST))["tensors"]
        self.outline = packing.unpack(archive.open(SKELETON).read(), lambda _, like: like)

    def read(self, only: Only = everything, allocate: packing.Visit = on_host) -> Tree:
        # A tied tensor is stored under its first name, and may be asked for by another.
        stored = packing.tensors_of(self.outline).items()
        wanted = {packing.identity(like) for name, like in stored if like.is_meta and only(name)}
        tensors: dict[str, Tensor] = {}

        def take(name: str, like: Tensor) -> Tensor:
            if like.is_meta and packing.identity(like) in wanted:
                return tensors.setdefault(name, on_host(name, like))
            return like

        state = dict(packing.map_tensors(self.outline, packing.once_if_tied(take)))
        self._load(tensors)
        for name, tensor in tensors.items():
            if zlib.crc32(packing.memory_of(tensor)) != self._checksums.get(name):
                raise Damaged(f"{name} fails its checksum")
        return state

    def _load(self, tensors: dict[str, Tensor]) -> None:
        import torch.distributed.checkpoint as dcp  # which takes a second

        reader = dcp.FileSystemReader("archive")
        reader.fs = _InArchive(self._archive)  # type: ignore[assignment]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is .*(disabled|unavailable)")
                dcp.load(tensors, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as wrapper:
            error = next(iter(wrapper.failures.values()))[0]
            if isinstance(error, TransferFailed):
                raise error from None
            raise Damaged("its tensors cannot be read") from None


class _InArchive:
    """The part of torch's `FileSystemBase` that reading takes."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        yield self._archive.open(os.path.basename(path))

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"
