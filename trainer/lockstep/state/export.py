"""Reads a checkpoint outside any job, with its shards joined and its frozen weights put back."""

import functools

from lockstep.collectives.place import Place
from lockstep.errors import BadInput, Damaged
from lockstep.protocol.archive import Archive
from lockstep.protocol.checkpoint_files import part_path
from lockstep.protocol.shared_file import SharedFile
from lockstep.state import resharding
from lockstep.state.frozen import Frozen
from lockstep.state.snapshot import Tree
from lockstep.state.stored import StoredState
from lockstep.storage import catalog, checkpoints
from lockstep.storage.fences import read_fences
from lockstep.storage.folder import Folder


def read_whole(folder: Folder, step: int | None) -> tuple[str, Tree]:
    """The path and the state of the checkpoint of that step, or else of the newest.

    Of what each rank has for itself, this gives rank 0's. Items that cannot be joined, such as
    ZeRO's partitions, are in a list `ranks`.
    """

    def download(path: str) -> Archive:
        file = checkpoints.download(folder, path, lambda _: SharedFile.in_memory())
        return Archive.of(file)

    path = _choose(folder, step)
    try:
        stored = StoredState(
            download(path), lambda shard: download(part_path(path, shard)), download
        )
        common, read = stored.read_common(None, is_per_rank=False)
        state = Frozen({}).put_back(common, stored.read_frozen)
        parts = state.get("parts", {})
        if "rows" in parts:
            state = resharding.put_together(state, None, Place(), read)
        elif part_of_rank := parts.get(resharding.PART_OF_RANK):
            state["ranks"] = list(map(functools.cache(read), part_of_rank))
    except Damaged as damage:
        raise BadInput(f"{folder.url(path)} is damaged: {damage}; choose another --step") from None
    return path, {key: value for key, value in state.items() if key != "parts"}


def _choose(folder: Folder, step: int | None) -> str:
    found = catalog.usable(folder, read_fences(folder))
    if not found:
        raise BadInput(f"{folder.location} has no checkpoint: name a run's folder")
    for checkpoint in found:
        if step in (None, checkpoint.step):
            return checkpoint.path
    steps = ", ".join(str(one.step) for one in found)
    raise BadInput(f"--step {step}: {folder.location} has checkpoints of steps {steps}")
