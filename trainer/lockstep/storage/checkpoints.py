"""Moves a snapshot's files to a checkpoint's folder and back, with their checksums."""

import contextlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from lockstep.errors import BadInput, Damaged
from lockstep.protocol.archive import Archive, ArchiveWriter
from lockstep.protocol.checkpoint_files import CHUNKS, FORMAT_VERSION, FROZEN, MANIFEST, SKELETON
from lockstep.protocol.shared_file import SharedFile
from lockstep.storage.folder import Folder
from lockstep.storage.multipart import Progress, ignore_progress


class _Checksummed:
    """Takes the CRC-32 of a stream while that is read."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        self.checksum = 0

    def read(self, size: int, /) -> bytes:
        data = self._source.read(size)
        self.checksum = zlib.crc32(data, self.checksum)
        return data


def upload(
    folder: Folder,
    path: str,
    archive: Archive,
    about: dict[str, Any],
    on_progress: Progress = ignore_progress,
) -> None:
    """`about` goes into the manifest, which is written last."""
    sizes = archive.sizes
    shared = [name for name in sizes if name.startswith(f"{FROZEN}/")]
    stored = frozen_files(folder) if shared else []
    # Their names say what they hold, so any writer may write them, and none needs a fence.
    for name in shared:
        if name not in stored:
            folder.upload(name, archive.open(name), sizes[name], on_progress)
    chunks = _Checksummed(archive.open(CHUNKS))
    try:
        folder.upload(f"{path}/{CHUNKS}", chunks, sizes[CHUNKS], on_progress)
        manifest = {"formatVersion": FORMAT_VERSION, **about, "files": {CHUNKS: chunks.checksum}}
        folder.write(f"{path}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        folder.sync(Path(folder.url(path)).parent)
    except Exception:
        with contextlib.suppress(Exception):
            folder.remove_file(f"{path}/{MANIFEST}")
            folder.remove_file(f"{path}/{CHUNKS}")
        raise


def frozen_files(folder: Folder) -> list[str]:
    return [f"{FROZEN}/{name}" for name in folder.names(FROZEN)]


def read_manifest(folder: Folder, path: str) -> dict[str, Any]:
    """Of any format, with the keys that format 3 has. Raises Damaged if it is not one."""
    text = folder.read(f"{path}/{MANIFEST}") or b""
    try:
        manifest = dict(json.loads(text))
        if manifest["formatVersion"] > FORMAT_VERSION:
            raise BadInput(f"{folder.url(path)} is from a newer Lockstep: upgrade")
        files = dict(manifest["files"])
        kind = "train" if SKELETON in files else "script"
        return (
            {"kind": kind} | manifest | {"files": files, "shards": int(manifest.get("shards", 0))}
        )
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None


def download(folder: Folder, path: str, new_file: Callable[[int], SharedFile]) -> SharedFile:
    """A checkpoint without its parts, a part, or a file of `frozen/`, as an archive.

    Raises Damaged for a bad one, and the store's own error if it cannot be asked.
    """
    checksums: dict[str, int | None] = {path: None}
    prefix = ""
    if not path.startswith(f"{FROZEN}/"):
        manifest = read_manifest(folder, path)
        checksums, prefix = manifest["files"], f"{path}/"
        # In formats 1 and 2, a recipe's manifest has a checksum for each tensor in these files.
        for name in folder.names(path) if "tensors" in manifest else ():
            if name == MANIFEST or name.endswith(".distcp"):
                checksums.setdefault(name, None)
    archive = ArchiveWriter(new_file(sum(folder.size(prefix + name) or 0 for name in checksums)))
    for name, expected in checksums.items():
        checksum = 0
        try:
            with archive.entry(name):
                for piece in folder.read_pieces(prefix + name):
                    checksum = zlib.crc32(piece, checksum)
                    archive.write(piece)
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        if expected not in (None, checksum):
            raise Damaged(f"{name} fails its checksum")
    archive.finish()
    return archive.file
