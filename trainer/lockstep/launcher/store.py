"""A script's checkpoints in the run's folder: each is a `state.pt` and a manifest.

That of a sharded model has a `state.bin` in its place, and a folder like itself for each shard.
"""

import json
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lockstep.errors import BadInput
from lockstep.storage import access, catalog, fences
from lockstep.storage.folder import Folder
from lockstep.storage.occupancy import Occupancy

STATE, PIECE = catalog.SCRIPT_STATE, catalog.SCRIPT_SHARD
PATIENCE_SECONDS = 30
_KEEP = 3


def _path_of(checkpoint: str, shard: int | None) -> str:
    return checkpoint if shard is None else catalog.part_path(checkpoint, shard)


def _checksum(file: BinaryIO) -> int:
    file.seek(0)
    total = 0
    while piece := file.read(1 << 24):
        total = zlib.crc32(piece, total)
    file.seek(0)
    return total


class PartMissing(Exception):
    """Another worker has not saved its share of a checkpoint."""


class InParts(NamedTuple):
    """One worker's share of a checkpoint. The file of no shard is the writer's."""

    step: int
    author: fences.Author
    shards: int
    files: Mapping[int | None, BinaryIO]


class Store:
    """Fenced and locked as a `train` job's folder is. Its calls block."""

    def __init__(self, location: str, job_uid: str) -> None:
        self._folder = Folder(location)
        self._job_uid = job_uid
        self.location, self._occupancy = self._folder.location, Occupancy(self._folder, job_uid)
        self._fence: fences.Fence | None = None

    def load(self, target: Path, notice: Callable[[str], None]) -> int | None:
        """Copies the newest sound checkpoint there, and returns its step."""
        found = self._newest(lambda path: self._read(path, STATE, target), notice)
        return found and found.step

    def choose(
        self, damaged: Mapping[str, str], notice: Callable[[str], None]
    ) -> tuple[str, int, int] | None:
        """The path, step and number of shards of the newest that is not known to be damaged."""

        def check(path: str) -> None:
            if path in damaged:
                raise catalog.Damaged(damaged[path])
            self._manifest(path, PIECE)

        found = self._newest(check, notice)
        return found and (found.path, found.step, self._manifest(found.path, PIECE)["shards"])

    def fetch(self, checkpoint: str, shard: int | None, target: Path) -> None:
        try:
            self._read(_path_of(checkpoint, shard), PIECE, target)
        except catalog.Damaged as damage:
            raise damage if shard is None else catalog.Damaged(f"part {shard}: {damage}") from None

    def _newest(
        self, read: Callable[[str], None], notice: Callable[[str], None]
    ) -> catalog.Checkpoint | None:
        folder = self._folder
        with access.refusals_as_bad_input(folder):
            access.check(folder)
            self._occupancy.renew()
        self._occupancy.refuse_if_taken(time.sleep)
        if not (candidates := catalog.resumable(folder, self._job_uid)):
            return None
        for checkpoint in candidates:
            try:
                read(checkpoint.path)
            except catalog.Damaged as damage:
                notice(f"warning: skipping the damaged checkpoint {checkpoint.path}: {damage}")
            else:
                notice(f"resuming from the checkpoint of step {checkpoint.step}")
                return checkpoint
        raise BadInput(
            f"every checkpoint in {folder.url(catalog.DIRECTORY)} is damaged:"
            " restore one, or use a new folder"
        )

    def _manifest(self, path: str, file: str) -> dict[str, Any]:
        try:
            manifest = dict(json.loads(self._folder.read(f"{path}/{catalog.MANIFEST}") or b""))
            if manifest["formatVersion"] > catalog.FORMAT_VERSION:
                raise BadInput(f"{self._folder.url(path)} is from a newer Lockstep: upgrade")
            if "tensors" in manifest:
                raise BadInput(f"{self.location} holds the run of a train job: use a new folder")
            if manifest["files"].keys() == {STATE, PIECE} - {file}:
                then, now = ("with", "without") if file == STATE else ("without", "with")
                raise BadInput(
                    f"{self.location} holds a run {then} fully_shard, and this script is {now} it:"
                    " undo that change, or use a new folder"
                )
            return manifest | {
                "checksum": manifest["files"][file],
                "shards": int(manifest.get("shards", 0)),
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            raise catalog.Damaged(f"{catalog.MANIFEST} cannot be read") from None

    def _read(self, path: str, name: str, target: Path) -> None:
        expected = self._manifest(path, name)["checksum"]
        try:
            self._folder.download(f"{path}/{name}", target)
        except FileNotFoundError:
            raise catalog.Damaged(f"{name} is missing") from None
        with target.open("rb") as file:
            if _checksum(file) != expected:
                raise catalog.Damaged(f"{name} fails its checksum")

    def take_over(self, author: fences.Author, step: int) -> None:
        """From now on, no earlier writer's checkpoint beyond this step counts."""
        self._occupancy.renew()
        self._fence = fences.put_up(self._folder, author, step)

    def renew(self) -> None:
        self._occupancy.renew()

    def save(self, step: int, state: BinaryIO) -> None:
        assert self._fence
        checkpoint = catalog.Checkpoint(step, self._fence.term)
        self._write(checkpoint.path, STATE, state, step=step)
        self._complete(checkpoint)

    def save_parts(self, share: InParts) -> None:
        checkpoint = catalog.Checkpoint(share.step, fences.term_of(self._folder, share.author))
        about = {"step": share.step, "shards": share.shards}
        for shard, file in share.files.items():
            if shard is not None and not catalog.has_part(self._folder, checkpoint.path, shard):
                self._write(_path_of(checkpoint.path, shard), PIECE, file, **about)
        if common := share.files.get(None):
            self._await_parts(checkpoint.path, share.shards)
            self._write(checkpoint.path, PIECE, common, **about)
            self._complete(checkpoint)

    def _await_parts(self, checkpoint: str, shards: int) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for shard in range(shards):
            while not catalog.has_part(self._folder, checkpoint, shard):
                if time.monotonic() > deadline:
                    raise PartMissing(
                        f"part {shard} of {checkpoint} is missing: do all workers share it?"
                    )
                time.sleep(0.05)

    def _write(self, path: str, name: str, file: BinaryIO, **about: int) -> None:
        manifest = {
            "formatVersion": catalog.FORMAT_VERSION,
            **about,
            "files": {name: _checksum(file)},
        }
        self._folder.upload(f"{path}/{name}", file)
        self._folder.write(f"{path}/{catalog.MANIFEST}", json.dumps(manifest).encode())

    def _complete(self, checkpoint: catalog.Checkpoint) -> None:
        assert self._fence
        folder = self._folder
        folder.sync(Path(folder.url(catalog.DIRECTORY)))
        found = fences.read_fences(folder)
        if found and found[-1].term[0] > self._fence.term[0]:
            raise BadInput(f"another job has taken over {self.location}")
        if found[-1:] == [self._fence]:
            catalog.prune(folder, found, _KEEP, checkpoint)

    def release(self) -> None:
        self._occupancy.release()
