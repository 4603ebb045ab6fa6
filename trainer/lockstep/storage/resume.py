"""Finds the state from which a run goes on, without changing anything in its folder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lockstep.errors import BadInput
from lockstep.state.frozen import Frozen
from lockstep.storage import catalog, checkpoints, frozen, record
from lockstep.storage.fences import read_fences
from lockstep.storage.folder import Folder


def newest_state(
    folder: Folder,
    wanted: dict[str, Any],
    weights: Frozen,
    notice: Callable[[str], None],
    damaged: Mapping[str, str] = {},
) -> dict[str, Any] | None:
    """`damaged` has what other ranks found wrong with their parts, by checkpoint."""
    fences = read_fences(folder)
    candidates, before = catalog.usable(folder, fences), record.read(folder)
    if not candidates:
        is_ours = before is not None and before.get("uid") == wanted["uid"]
        # This job's own writer may have died just before its first manifest.
        if len(written := catalog.fully_written(folder, fences)) > is_ours:
            raise BadInput(
                f"no checkpoint in {folder.location} has its manifest.json, not even"
                f" {written[0].path}: restore the manifests, or use a new folder"
            )
        if not is_ours and folder.exists("model.pt"):
            raise BadInput(
                f"{folder.location} holds a model.pt but no checkpoint to resume from:"
                " use a new folder, so that it is not overwritten"
            )
        return None
    changes = record.changes(folder, before, wanted) if before else []
    for checkpoint in candidates:
        try:
            if checkpoint.path in damaged:
                raise catalog.Damaged(damaged[checkpoint.path])
            state = checkpoints.read(folder, checkpoint.path) | {"path": checkpoint.path}
            state = weights.put_back(state, weights.current(), partial(frozen.read, folder))
        except catalog.Damaged as damage:
            notice(f"warning: skipping the damaged checkpoint {checkpoint.path}: {damage}")
            continue
        notice(f"resuming from the checkpoint of step {checkpoint.step}")
        if changes:
            notice(f"changed since then: {', '.join(changes)}")
        return state
    raise BadInput(
        f"every checkpoint in {folder.url(catalog.DIRECTORY)} is damaged:"
        " restore one, or use a new folder"
    )
