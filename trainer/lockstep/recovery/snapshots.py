"""Writes a rank's state as snapshots, for whatever purpose, and gives them to its agent."""

import time
import uuid
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.place import Place
from lockstep.protocol.archive import ArchiveWriter, SharedFile
from lockstep.protocol.checkpoint_files import CHUNKS
from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.recovery.context import Tracked
from lockstep.state import frozen, packing, snapshot
from lockstep.state.frozen import Checksums
from lockstep.state.snapshot import Chunk, Tree


class Piece(NamedTuple):
    """What becomes one snapshot: the state that all ranks hold alike, or this rank's part."""

    tree: Tree
    shard: int | None = None
    chunks: dict[str, Chunk] | None = None


class FrozenRule(NamedTuple):
    """Which frozen weights a snapshot leaves out, if they are unchanged."""

    left_out: Checksums
    elsewhere: Callable[[str, int], bool] = lambda *_: True
    """The others come with it as files of `frozen/`, which storage then keeps once."""


class SnapshotWriter:
    """For one rank in one round."""

    def __init__(
        self, tracked: Tracked, heartbeat: Heartbeat, place: Place, shards: list[int]
    ) -> None:
        """`shards` has the part that each rank holds."""
        self._registry = tracked.registry
        self._frozen = tracked.frozen
        self._heartbeat = heartbeat
        self._place = place
        self._shard = shards[place.rank]
        self.is_sharded = not self._registry.is_replicated
        self._shards = max(shards) + 1 if self.is_sharded else 0
        self.is_primary = shards.index(self._shard) == place.rank
        """Under hybrid sharding several ranks hold a part, and the first is the one to save it."""

    def pieces(self, tree: Tree) -> tuple[Piece, Piece | None]:
        common, own, chunks = self._registry.split(tree, self._place)
        return Piece(common), Piece(own, self._shard, chunks) if self._shards else None

    def for_recovery(self) -> FrozenRule:
        return FrozenRule(self._frozen.rebuildable)

    def for_storage(self, stored: Collection[str]) -> FrozenRule:
        return FrozenRule(self._frozen.at_start, lambda *key: frozen.path_of(*key) in stored)

    def for_both(self, stored: Collection[str]) -> FrozenRule:
        def is_elsewhere(name: str, total: int) -> bool:
            is_rebuildable = self._frozen.rebuildable.get(name) == total
            return is_rebuildable and frozen.path_of(name, total) in stored

        return FrozenRule(self._frozen.at_start, is_elsewhere)

    def write(
        self,
        piece: Piece,
        version: StateVersion,
        file: SharedFile,
        rule: FrozenRule,
        id: str = "",
        *,
        is_checkpoint: bool = False,
    ) -> Snapshot:
        """From any thread, while the state cannot be committed."""
        tree, archive = piece.tree, ArchiveWriter(file)
        if piece.shard is None:
            tree = self._leave_out_frozen(tree, rule, archive)
        with archive.entry(CHUNKS):
            skeleton = snapshot.write(archive, tree, piece.chunks or {}, self._note_progress)
        if is_checkpoint:
            packing.from_bytes(skeleton)  # better to hear now that it would not load
        is_primary = piece.shard is None or self.is_primary
        nbytes = archive.finish()
        return Snapshot(
            id or uuid.uuid4().hex, version, nbytes, piece.shard, self._shards, is_primary
        )

    def _leave_out_frozen(self, tree: Tree, rule: FrozenRule, archive: ArchiveWriter) -> Tree:
        unchanged = self._frozen.unchanged(tree, rule.left_out, self._on_host)
        tensors = self._frozen.in_state(tree)
        for name, total in unchanged.items():
            if not rule.elsewhere(name, total):
                with archive.entry(frozen.path_of(name, total)):
                    torch.save(packing.cpu_copy(name, tensors[name]), archive)  # type: ignore[arg-type]
                self._note_progress()
        return self._frozen.leave_out(tree, unchanged)

    def _on_host(self, tensor: Tensor) -> Tensor:
        """A GPU that is stuck may run no further kernel."""
        self._note_progress()
        return tensor.cpu()

    def _note_progress(self) -> None:
        self._heartbeat.copied_at = time.monotonic()
