"""Finds the state from which a run goes on, without changing anything in its folder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lockstep.errors import BadInput
from lockstep.state import packing, resharding
from lockstep.state.frozen import LEFT_OUT, Frozen
from lockstep.state.layouts import Rows
from lockstep.storage import catalog, checkpoints, frozen, record
from lockstep.storage.folder import Folder

# Marks an unsharded checkpoint that is read as one part, and lists its tensors in `frozen/`.
_UNSHARDED = "unsharded"


def newest_state(
    folder: Folder,
    wanted: dict[str, Any],
    weights: Frozen,
    notice: Callable[[str], None],
    damaged: Mapping[str, str] = {},
    rows: Rows | None = None,
) -> dict[str, Any] | None:
    """`damaged` has what other ranks found wrong with their parts, by checkpoint."""
    candidates = catalog.resumable(folder, wanted["uid"])
    before = record.read(folder)
    if not candidates:
        is_ours = before is not None and before.get("uid") == wanted["uid"]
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
            state = _read_common(folder, checkpoint.path, rows) | {"path": checkpoint.path}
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


def _read_common(folder: Folder, path: str, rows: Rows | None) -> dict[str, Any]:
    """If the checkpoint is unsharded and the model is not, each rank reads its weights later."""
    outline = checkpoints.outline(folder, path) if rows else {}
    is_unsharded = rows and "rows" not in outline.get("parts", {})
    if not (rows and is_unsharded and (whole := rows.to_split(packing.tensors_of(outline)))):
        return checkpoints.read(folder, path)
    state = checkpoints.read(folder, path, lambda name: name not in whole)
    listed = state.pop(LEFT_OUT, {})
    in_files = {name: file for name, file in listed.items() if name in whole}
    others = {name: file for name, file in listed.items() if name not in whole}
    return resharding.as_one_part(state, whole) | {LEFT_OUT: others, _UNSHARDED: in_files}


def part_reader(folder: Folder, common: dict[str, Any]) -> resharding.ReadPart:
    """For the state that `newest_state` has returned."""

    def read(rank: int, only: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
        if (in_files := common.get(_UNSHARDED)) is None:
            return checkpoints.read(folder, catalog.part_path(common["path"], rank), only)
        tensors = packing.tensors_of(checkpoints.read(folder, common["path"], only))
        return tensors | {n: frozen.read(folder, *file) for n, file in in_files.items() if only(n)}

    return read
