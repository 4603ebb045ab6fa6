"""Writes and reads the tensors of a `train` job's checkpoint."""

import contextlib
import json
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.storage.catalog import FORMAT_VERSION, MANIFEST, SKELETON, Damaged, may_pass, remove
from lockstep.storage.dcp_objects import aimed_at
from lockstep.storage.folder import Folder

_METADATA = ".metadata"

warnings.filterwarnings("ignore", "torch.distributed is .*(disabled|unavailable)")


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


@contextlib.contextmanager
def _unwrapped_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as wrapper:
        error = next(iter(wrapper.failures.values()))[0]
        # torch's serialiser hides the OSError of a full disk behind an error of its own.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def write(folder: Folder, path: str, step: int, state: dict[str, Any]) -> None:
    skeleton, tensors = packing.pack(state)
    packing.unpack(skeleton, lambda _, tensor: tensor)  # better to hear now that it would not load
    url = folder.url(path)
    # The tensors are on the host already, and copying ahead would synchronise the GPU.
    storage = dcp.FileSystemWriter(url, sync_files=not folder.is_remote, per_thread_copy_ahead=0)
    try:
        with _unwrapped_errors():
            dcp.save(tensors, storage_writer=aimed_at(folder, path, storage), no_dist=True)
        folder.write(f"{path}/{SKELETON}", skeleton)
        metadata = folder.read(f"{path}/{_METADATA}") or b""
        manifest = {
            "formatVersion": FORMAT_VERSION,
            "step": step,
            "files": {SKELETON: zlib.crc32(skeleton), _METADATA: zlib.crc32(metadata)},
            "tensors": {name: _checksum(tensor) for name, tensor in tensors.items()},
        }
        folder.write(f"{path}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        folder.sync(Path(url).parent)
    except Exception:
        with contextlib.suppress(Exception):
            remove(folder, path, with_parts=False)
        raise


def outline(folder: Folder, path: str) -> dict[str, Any]:
    """The state with meta tensors."""
    return packing.unpack(_read_manifest(folder, path)[1], lambda _, like: like)


def read(folder: Folder, path: str, only: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
    """Raises Damaged for a bad checkpoint, and the store's own error if it cannot be asked."""
    checksums, skeleton = _read_manifest(folder, path)
    tensors: dict[str, torch.Tensor] = {}
    # A tied tensor is stored under its first name, and may be asked for by another.
    outline = packing.unpack(skeleton, lambda _, like: like)
    stored = ((name, like) for name, like in packing.tensors_of(outline).items() if like.is_meta)
    wanted = {packing.identity(like) for name, like in stored if only(name)}

    def allocate(name: str, like: torch.Tensor) -> torch.Tensor:
        if like.is_meta and packing.identity(like) in wanted:
            return tensors.setdefault(name, torch.empty_like(like, device="cpu"))
        return like

    state = dict(packing.map_tensors(outline, packing.once_if_tied(allocate)))
    storage = aimed_at(folder, path, dcp.FileSystemReader(folder.url(path)))
    try:
        with _unwrapped_errors():
            dcp.load(tensors, storage_reader=storage, no_dist=True)
    except Exception as error:
        if may_pass(error):
            raise
        folder.names(path)  # raises if the store has gone away meanwhile
        raise Damaged("its tensors cannot be read") from None
    for name, tensor in tensors.items():
        if _checksum(tensor) != checksums.get(name):
            raise Damaged(f"{name} fails its checksum")
    return state


def _read_manifest(folder: Folder, path: str) -> tuple[dict[str, int], bytes]:
    text = folder.read(f"{path}/{MANIFEST}") or b""
    try:
        manifest = json.loads(text)
        if manifest["formatVersion"] > FORMAT_VERSION:
            raise BadInput(f"{folder.url(path)} is from a newer Lockstep: upgrade")
        expected = {name: manifest["files"][name] for name in (_METADATA, SKELETON)}
        checksums = dict(manifest["tensors"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    files = {name: folder.read(f"{path}/{name}") or b"" for name in expected}
    for name, data in files.items():
        if zlib.crc32(data) != expected[name]:
            raise Damaged(f"{name} fails its checksum")
    return checksums, files[SKELETON]
