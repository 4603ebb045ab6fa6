"""Checkpoints: immutable folders that exist once their manifest does, which is written last."""

import contextlib
import errno
import json
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.storage.fences import Fence, Term, is_followed, term_name
from lockstep.storage.folder import Folder

FORMAT_VERSION = 1
DIRECTORY = "checkpoints"
_PART_PREFIX = "part-"
_MANIFEST, _SKELETON, _METADATA = "manifest.json", "skeleton.pt", ".metadata"
_NAME = re.compile(r"step-(\d+)_run-(\d+)_generation-(\d+)_round-(\d+)")

warnings.filterwarnings("ignore", "torch.distributed is .*(disabled|unavailable)")


class Damaged(Exception):
    """The store answered, and what it holds is not what was written."""


class Checkpoint(NamedTuple):
    """Identifies a checkpoint by its step and its writer's term."""

    step: int
    term: Term

    @property
    def path(self) -> str:
        return f"{DIRECTORY}/step-{self.step:09}_{term_name(self.term)}"


def _listed(folder: Folder) -> list[Checkpoint]:
    matches = filter(None, map(_NAME.fullmatch, folder.names(DIRECTORY)))
    found = (Checkpoint(int(m[1]), (int(m[2]), int(m[3]), int(m[4]))) for m in matches)
    return sorted(found, reverse=True)


def usable(folder: Folder, fences: list[Fence]) -> list[Checkpoint]:
    """The newest first."""
    return _having(_MANIFEST, folder, fences)


def fully_written(folder: Folder, fences: list[Fence]) -> list[Checkpoint]:
    """Those that have the last file before the manifest, and so very likely had that too."""
    return _having(_SKELETON, folder, fences)


def _having(name: str, folder: Folder, fences: list[Fence]) -> list[Checkpoint]:
    followed = [one for one in _listed(folder) if is_followed(one.term, one.step, fences)]
    return [one for one in followed if folder.exists(f"{one.path}/{name}")]


def part_path(checkpoint: str, rank: int) -> str:
    return f"{checkpoint}/{_PART_PREFIX}{rank:05}"


def has_part(folder: Folder, checkpoint: str, rank: int) -> bool:
    """By listing: NFS would remember for 30 s that a name was not there."""
    path = part_path(checkpoint, rank)
    return Path(path).name in folder.names(checkpoint) and _MANIFEST in folder.names(path)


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
    options: dict[str, Any] = folder.options | {"per_thread_copy_ahead": 0}
    try:
        if folder.is_remote:
            storage: dcp.FileSystemWriter = FsspecWriter(url, sync_files=False, **options)
        else:
            storage = dcp.FileSystemWriter(url, **options)
        with _unwrapped_errors():
            dcp.save(tensors, storage_writer=storage, no_dist=True)
        folder.write(f"{path}/{_SKELETON}", skeleton)
        metadata = folder.read(f"{path}/{_METADATA}") or b""
        manifest = {
            "formatVersion": FORMAT_VERSION,
            "step": step,
            "files": {_SKELETON: zlib.crc32(skeleton), _METADATA: zlib.crc32(metadata)},
            "tensors": {name: _checksum(tensor) for name, tensor in tensors.items()},
        }
        folder.write(f"{path}/{_MANIFEST}", json.dumps(manifest, indent=1).encode())
        folder.sync(Path(url).parent)
    except Exception:
        with contextlib.suppress(Exception):
            _remove(folder, path, with_parts=False)
        raise


def may_pass(error: Exception) -> bool:
    """Whether the store is in trouble, as opposed to what it holds."""
    lasting = (None, errno.ENOENT, errno.EINVAL)
    return (
        type(error).__module__.startswith(("botocore", "aiohttp"))
        or (isinstance(error, OSError) and error.errno not in lasting)
        or isinstance(error, PermissionError | ConnectionError | TimeoutError)
    )


def read(folder: Folder, path: str, only: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
    """Raises Damaged for a bad checkpoint, and the store's own error if it cannot be asked."""
    checksums, skeleton = _read_manifest(folder, path)
    tensors: dict[str, torch.Tensor] = {}

    def allocate(name: str, like: torch.Tensor) -> torch.Tensor:
        return (
            tensors.setdefault(name, torch.empty_like(like, device="cpu")) if only(name) else like
        )

    state, url = packing.unpack(skeleton, allocate), folder.url(path)
    storage = FsspecReader(url, **folder.options) if folder.is_remote else dcp.FileSystemReader(url)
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
    text = folder.read(f"{path}/{_MANIFEST}") or b""
    try:
        manifest = json.loads(text)
        if manifest["formatVersion"] > FORMAT_VERSION:
            raise BadInput(f"{folder.url(path)} is from a newer Lockstep: upgrade")
        expected = {name: manifest["files"][name] for name in (_METADATA, _SKELETON)}
        checksums = dict(manifest["tensors"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{_MANIFEST} cannot be read") from None
    files = {name: folder.read(f"{path}/{name}") or b"" for name in expected}
    for name, data in files.items():
        if zlib.crc32(data) != expected[name]:
            raise Damaged(f"{name} fails its checksum")
    return checksums, files[_SKELETON]


def prune(folder: Folder, fences: list[Fence], keep: int, saved: Checkpoint) -> None:
    """Call only after a save, and only as the newest writer."""
    kept, listed = usable(folder, fences)[:keep], _listed(folder)
    for checkpoint in listed:
        # A rank that is ahead may be writing its part of the next one.
        under_way = checkpoint.term == saved.term and checkpoint.step > saved.step
        if checkpoint not in kept and not under_way:
            _remove(folder, checkpoint.path)
    # A fence matters while an earlier writer may still be alive, or its checkpoints exist.
    oldest = min(checkpoint.term for checkpoint in listed)
    for fence in fences[:-100]:
        if fence.term < oldest:
            folder.remove(fence.file)


def remove_unfinished(folder: Folder, before: Checkpoint) -> None:
    """Parts that never became a checkpoint could otherwise fill the disk."""
    for checkpoint in _listed(folder):
        if checkpoint < before and not folder.exists(f"{checkpoint.path}/{_MANIFEST}"):
            _remove(folder, checkpoint.path)


def _remove(folder: Folder, path: str, *, with_parts: bool = True) -> None:
    folder.remove(f"{path}/{_MANIFEST}")
    names = [] if with_parts else folder.names(path)
    if not any(name.startswith(_PART_PREFIX) for name in names):
        folder.remove(path)
