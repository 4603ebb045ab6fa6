"""Moves a snapshot's files to a checkpoint's folder and back, with their checksums."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from lockstep.errors import BadInput, Damaged
from lockstep.protocol.archive import Archive, ArchiveWriter, SharedFile
from lockstep.protocol.checkpoint_files import CHUNKS, FORMAT_VERSION, FROZEN, MANIFEST, SKELETON
from lockstep.storage.folder import Folder

_PIECE_BYTES = 4 * 1024 * 1024


def upload(folder: Folder, path: str, archive: Archive, about: dict[str, Any]) -> None:
    """`about` goes into the manifest, which is written last."""
    shared = [name for name in archive.sizes if name.startswith(f"{FROZEN}/")]
    stored = frozen_files(folder) if shared else []
    # Their names say what they hold, so any writer may write them, and none needs a fence.
    for name in shared:
        if name not in stored:
            folder.upload(name, archive.open(name))
    checksums = {CHUNKS: _copy(archive.open(CHUNKS), None)}
    manifest = {"formatVersion": FORMAT_VERSION, **about, "files": checksums}
    try:
        folder.upload(f"{path}/{CHUNKS}", archive.open(CHUNKS))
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


def download(folder: Folder, path: str, target: SharedFile) -> None:
    """A checkpoint without its parts, a part, or a file of `frozen/`, as an archive.

    Raises Damaged for a bad one, and the store's own error if it cannot be asked.
    """
    archive = ArchiveWriter(target)
    if path.startswith(f"{FROZEN}/"):
        _download_file(folder, path, path, archive)
    else:
        manifest = read_manifest(folder, path)
        for name, checksum in manifest["files"].items():
            if _download_file(folder, f"{path}/{name}", name, archive) != checksum:
                raise Damaged(f"{name} fails its checksum")
        # In formats 1 and 2, a recipe's manifest has a checksum for each tensor in these files.
        for name in folder.names(path) if "tensors" in manifest else ():
            if name == MANIFEST or name.endswith(".distcp"):
                _download_file(folder, f"{path}/{name}", name, archive)
    archive.finish()


def _download_file(folder: Folder, path: str, name: str, archive: ArchiveWriter) -> int:
    try:
        with folder.open(path, "rb") as source, archive.entry(name):
            return _copy(source, archive)
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None


def _copy(source: BinaryIO, target: ArchiveWriter | None) -> int:
    """Returns the CRC-32."""
    checksum = 0
    while piece := source.read(_PIECE_BYTES):
        checksum = zlib.crc32(piece, checksum)
        if target:
            target.write(piece)
    return checksum
