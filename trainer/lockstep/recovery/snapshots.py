"""Writes a rank's state as snapshots, for whatever purpose, and gives them to its agent."""

import uuid
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.place import Place
from lockstep.protocol.archive import ArchiveWriter
from lockstep.protocol.checkpoint_files import CHUNKS
from lockstep.protocol.rank_messages import Written
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.recovery.context import Tracked
from lockstep.recovery.link import Link
from lockstep.state import frozen, packing, snapshot
from lockstep.state.frozen import Checksums
from lockstep.state.snapshot import Chunk, Tree

SHARE_IF_SPILLED = 0.1
"""A copy holds up the next update. One that goes through the disk gets this share of the time."""


class Piece(NamedTuple):
    """What becomes one snapshot: the state that all ranks hold alike, or this rank's part."""

    tree: Tree
    shard: int | None = None
    chunks: dict[str, Chunk] | None = None


class Copy(NamedTuple):
    """A snapshot that is ready to be sent to the agent."""

    message: Written
    file: SharedFile


class FrozenRule(NamedTuple):
    """Which frozen weights a snapshot leaves out, if they are unchanged."""

    left_out: Checksums
    elsewhere: Callable[[str, int], bool] = lambda *_: True
    """The others come with it as files of `frozen/`, which storage then keeps once."""


class SnapshotWriter:
    """For one rank in one round."""

    def __init__(self, tracked: Tracked, link: Link, place: Place, shards: list[int]) -> None:
        """`shards` has the part that each rank holds."""
        self._registry = tracked.registry
        self._frozen = tracked.frozen
        self._link = link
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

    def nbytes(self, piece: Piece) -> int:
        """Without the frozen weights that every process builds."""
        rebuildable = self._frozen.rebuildable if piece.shard is None else {}
        return packing.nbytes(self._frozen.leave_out(piece.tree, rebuildable))

    def write(
        self,
        piece: Piece,
        version: StateVersion,
        rule: FrozenRule,
        older: SharedFile | None = None,
        id: str = "",
        *,
        is_checkpoint: bool = False,
        is_checked: bool = False,
    ) -> Copy:
        """From any thread, while the state cannot be committed. It overwrites the older file, if
        it can. Raises OSError if there is no room."""
        note_progress = self._link.heartbeat.note_copy
        tree, files = self._leave_out_frozen(piece, rule)
        with self._link.filling(packing.nbytes([tree, files]), older) as file:
            archive = ArchiveWriter(file, note_progress)
            for path, tensor in files.items():
                with archive.entry(path):
                    torch.save(packing.cpu_copy(path, tensor), archive)  # type: ignore[arg-type]
            with archive.entry(CHUNKS):
                skeleton = snapshot.write(archive, tree, piece.chunks or {}, self._registry.staging)
            nbytes = archive.finish()
        if is_checkpoint:
            packing.from_bytes(skeleton)  # better to hear now that it would not load
        is_primary = piece.shard is None or self.is_primary
        id = id or uuid.uuid4().hex
        written = Snapshot(
            id, version, nbytes, piece.shard, self._shards, is_primary, is_checked=is_checked
        )
        return Copy(Written(written, is_checkpoint), file)

    def _leave_out_frozen(self, piece: Piece, rule: FrozenRule) -> tuple[Tree, dict[str, Tensor]]:
        """Also gives those that come with it as files, by their paths."""
        if piece.shard is not None:
            return piece.tree, {}
        unchanged = self._frozen.unchanged(piece.tree, rule.left_out, self._on_host)
        tensors = self._frozen.in_state(piece.tree)
        files = {
            frozen.path_of(name, total): tensors[name]
            for name, total in unchanged.items()
            if not rule.elsewhere(name, total)
        }
        return self._frozen.leave_out(piece.tree, unchanged), files

    def _on_host(self, tensor: Tensor) -> Tensor:
        """A GPU that is stuck may run no further kernel."""
        self._link.heartbeat.note_copy()
        return tensor.cpu()
