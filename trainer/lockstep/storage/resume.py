"""Finds the checkpoint from which a run goes on, without changing anything in its folder."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lockstep.errors import BadInput, Damaged
from lockstep.protocol.shared_file import SharedFile
from lockstep.storage import catalog, checkpoints, record
from lockstep.storage.files import MODEL
from lockstep.storage.folder import Folder


class Found(NamedTuple):
    """A checkpoint whose own files are sound. Its parts have not been looked at."""

    checkpoint: catalog.Checkpoint
    shards: int
    file: SharedFile
    changes: list[str]
    """How the job's settings differ from the run's."""


def newest(
    folder: Folder,
    wanted: dict[str, Any],
    damaged: Mapping[str, str],
    notice: Callable[[str], None],
    new_file: Callable[[int], SharedFile],
) -> Found | None:
    """`wanted` is the job's `run.json`. `damaged` has what ranks found wrong, by checkpoint."""
    kind = record.kind_of(wanted)
    candidates = catalog.resumable(folder, wanted["uid"])
    before = (
        None if kind == "script" and record.is_foreign(folder, record.FILE) else record.read(folder)
    )
    if before:
        _refuse_other_kind(folder, record.kind_of(before), kind)
    if not candidates:
        is_ours = before is not None and before.get("uid") == wanted["uid"]
        # A script's model.pt is its own business, and may be what it starts from.
        if kind == "train" and not is_ours and folder.exists(MODEL):
            raise BadInput(
                f"{folder.location} holds a model.pt but no checkpoint to resume from:"
                " use a new folder, so that it is not overwritten"
            )
        return None
    changes = record.changes(folder, before, wanted) if before else []
    for checkpoint in candidates:
        try:
            if checkpoint.path in damaged:
                raise Damaged(damaged[checkpoint.path])
            manifest = checkpoints.read_manifest(folder, checkpoint.path)
            _refuse_other_kind(folder, manifest["kind"], kind)
            file = checkpoints.download(folder, checkpoint.path, new_file)
        except Damaged as damage:
            notice(f"warning: skipping the damaged checkpoint {checkpoint.path}: {damage}")
        else:
            return Found(checkpoint, manifest["shards"], file, changes)
    raise BadInput(
        f"every checkpoint in {folder.url(catalog.DIRECTORY)} is damaged:"
        " restore one, or use a new folder"
    )


def _refuse_other_kind(folder: Folder, stored: str, wanted: str) -> None:
    if stored != wanted:
        job = "a script" if stored == "script" else "a train job"
        raise BadInput(f"{folder.location} holds the run of {job}: use a new folder")
