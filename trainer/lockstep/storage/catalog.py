"""Which checkpoints a run's folder has. One exists once its manifest, the last file, does."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lockstep.errors import BadInput
from lockstep.protocol.checkpoint_files import MANIFEST, STATE_FILES, part_path
from lockstep.storage.fences import Fence, Term, is_followed, read_fences, term_name
from lockstep.storage.folder import Folder

DIRECTORY = "checkpoints"
_NAME = re.compile(r"step-(\d+)_run-(\d+)_generation-(\d+)_round-(\d+)")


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
    return _having(MANIFEST, folder, fences)


def resumable(folder: Folder, job_uid: str) -> list[Checkpoint]:
    """The usable ones. Raises BadInput if going on here would bury a run, or mix two."""
    fences = read_fences(folder)
    own_runs = {fence.term[0] for fence in fences if fence.job_uid == job_uid}
    if own_runs and fences[-1].term[0] not in own_runs:
        raise BadInput(
            f"another job has taken over {folder.location}, so the checkpoints there are no longer"
            " this job's: create a new job, in another folder"
        )
    if candidates := usable(folder, fences):
        return candidates
    written = [one for name in STATE_FILES for one in _having(name, folder, fences)]
    # This job's own writer may have died just before its first manifest.
    if written[1:] or (written and written[0].term[0] not in own_runs):
        raise BadInput(
            f"no checkpoint in {folder.location} has its manifest.json, not even"
            f" {written[0].path}: restore the manifests, or use a new folder"
        )
    return []


def _having(name: str, folder: Folder, fences: list[Fence]) -> list[Checkpoint]:
    followed = [one for one in _listed(folder) if is_followed(one.term, one.step, fences)]
    return [one for one in followed if folder.exists(f"{one.path}/{name}")]


def has_part(folder: Folder, checkpoint: str, shard: int) -> bool:
    if folder.is_remote:
        return folder.exists(f"{part_path(checkpoint, shard)}/{MANIFEST}")
    return not missing_parts(folder, checkpoint, [shard])


def missing_parts(folder: Folder, checkpoint: str, shards: list[int]) -> list[int]:
    """Those among `shards`, with one listing however many there are."""
    paths = {shard: part_path(checkpoint, shard) for shard in shards}
    if folder.is_remote:
        files = set(folder.files(checkpoint))
        return [shard for shard, path in paths.items() if f"{path}/{MANIFEST}" not in files]
    # NFS would remember for 30 s that a name was not there, if it were asked for that.
    begun = set(folder.names(checkpoint))
    return [
        shard
        for shard, path in paths.items()
        if not (Path(path).name in begun and MANIFEST in folder.names(path))
    ]


def prune(
    folder: Folder,
    fences: list[Fence],
    keep: int,
    saved: Checkpoint,
    before_each: Callable[[], None] = lambda: None,
) -> None:
    """Call only after a save, and only as the newest writer."""
    kept, listed = usable(folder, fences)[:keep], _listed(folder)
    for checkpoint in listed:
        # A rank that is ahead may be writing its part of the next one, and one that is behind
        # its part of this one, if an earlier round has saved that already.
        under_way = checkpoint.term == saved.term and checkpoint.step >= saved.step
        if checkpoint not in kept and not under_way:
            remove(folder, checkpoint.path, before_each)
    # A fence matters while an earlier writer may still be alive, or its checkpoints exist.
    oldest = min(checkpoint.term for checkpoint in listed)
    for fence in fences[:-100]:
        if fence.term < oldest:
            folder.remove(fence.file)


def remove_unfinished(folder: Folder, before: Checkpoint, before_each: Callable[[], None]) -> None:
    """Parts that never became a checkpoint could otherwise fill the disk."""
    for checkpoint in _listed(folder):
        if checkpoint < before and not folder.exists(f"{checkpoint.path}/{MANIFEST}"):
            remove(folder, checkpoint.path, before_each)


def remove(folder: Folder, path: str, before_each: Callable[[], None] = lambda: None) -> None:
    """`before_each` is called for each file, of which there may be thousands."""
    folder.remove(f"{path}/{MANIFEST}")
    folder.remove(path, before_each)


def remove_from(folder: Folder, step: int, run: int) -> None:
    """The checkpoints that one job has written of that step and later ones."""
    for checkpoint in _listed(folder):
        if checkpoint.step >= step and checkpoint.term[0] == run:
            remove(folder, checkpoint.path)
