"""A script's checkpoints in the run's folder: each is a `state.pt` and a manifest."""

import json
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from lockstep.errors import BadInput
from lockstep.storage import catalog, fences
from lockstep.storage.folder import Folder
from lockstep.storage.occupancy import Occupancy

STATE = "state.pt"
_KEEP = 3


def _checksum(file: BinaryIO) -> int:
    file.seek(0)
    total = 0
    while piece := file.read(1 << 24):
        total = zlib.crc32(piece, total)
    file.seek(0)
    return total


class Store:
    """Fenced and locked as a `train` job's folder is. Its calls block."""

    def __init__(self, location: str, job_uid: str) -> None:
        self._folder = Folder(location)
        self.location, self._occupancy = self._folder.location, Occupancy(self._folder, job_uid)
        self._fence: fences.Fence | None = None

    def load(self, target: Path, notice: Callable[[str], None]) -> int | None:
        """Copies the newest sound checkpoint there, and returns its step."""
        folder = self._folder
        try:
            self._occupancy.renew()
        except (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError) as error:
            cause = f"cannot use {self.location}: {error.strerror or error}"
            raise BadInput(f"{cause}: check the path and permissions") from None
        self._occupancy.refuse_if_taken(time.sleep)
        if not (candidates := catalog.usable(folder, fences.read_fences(folder))):
            return None
        for checkpoint in candidates:
            try:
                self._read(checkpoint.path, target)
            except catalog.Damaged as damage:
                notice(f"warning: skipping the damaged checkpoint {checkpoint.path}: {damage}")
            else:
                notice(f"resuming from the checkpoint of step {checkpoint.step}")
                return checkpoint.step
        raise BadInput(
            f"every checkpoint in {folder.url(catalog.DIRECTORY)} is damaged:"
            " restore one, or use a new folder"
        )

    def _read(self, path: str, target: Path) -> None:
        try:
            manifest = json.loads(self._folder.read(f"{path}/{catalog.MANIFEST}") or b"")
            if manifest["formatVersion"] > catalog.FORMAT_VERSION:
                raise BadInput(f"{self._folder.url(path)} is from a newer Lockstep: upgrade")
            if "tensors" in manifest:
                raise BadInput(f"{self.location} holds the run of a train job: use a new folder")
            expected = manifest["files"][STATE]
            self._folder.download(f"{path}/{STATE}", target)
        except (ValueError, KeyError, TypeError):
            raise catalog.Damaged(f"{catalog.MANIFEST} cannot be read") from None
        except FileNotFoundError:
            raise catalog.Damaged(f"{STATE} is missing") from None
        with target.open("rb") as file:
            if _checksum(file) != expected:
                raise catalog.Damaged(f"{STATE} fails its checksum")

    def take_over(self, author: fences.Author, step: int) -> None:
        """From now on, no earlier writer's checkpoint beyond this step counts."""
        self._occupancy.renew()
        self._fence = fences.put_up(self._folder, author, step)

    def renew(self) -> None:
        self._occupancy.renew()

    def save(self, step: int, state: BinaryIO) -> None:
        assert self._fence
        folder, checkpoint = self._folder, catalog.Checkpoint(step, self._fence.term)
        files = {STATE: _checksum(state)}
        manifest = {"formatVersion": catalog.FORMAT_VERSION, "step": step, "files": files}
        folder.upload(f"{checkpoint.path}/{STATE}", state)
        folder.write(f"{checkpoint.path}/{catalog.MANIFEST}", json.dumps(manifest).encode())
        folder.sync(Path(folder.url(catalog.DIRECTORY)))
        found = fences.read_fences(folder)
        if found and found[-1].term[0] > self._fence.term[0]:
            raise BadInput(f"another job has taken over {self.location}")
        if found[-1:] == [self._fence]:
            catalog.prune(folder, found, _KEEP, checkpoint)

    def release(self) -> None:
        self._occupancy.release()
