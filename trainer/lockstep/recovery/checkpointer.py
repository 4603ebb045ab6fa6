"""A rank's part in checkpoints: the writer copies what is common, and each rank what is its own."""

import contextlib
import math
import threading
import time

from lockstep.errors import NoRoom
from lockstep.protocol.rank_messages import AwaitCheckpoints, Saves
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import StateVersion
from lockstep.recovery.context import RoundContext
from lockstep.recovery.snapshots import Copy, Piece, SnapshotWriter


class Checkpointer:
    """One round's. The agent writes the copies to storage."""

    def __init__(
        self,
        round: RoundContext,
        writer: SnapshotWriter,
        every_seconds: float,
        saved_step: int,
    ) -> None:
        self._round = round
        self._writer = writer
        self._every_seconds = every_seconds
        self._files: dict[int | None, SharedFile] = {}
        self._sizes: dict[int | None, int] = {}
        self._preparing: threading.Thread | None = None
        self._stored_frozen: list[str] = []
        self._begun_at = -math.inf
        self._answered: Saves | None = None
        self.saved_step = saved_step
        self.is_spoilt = False
        """The next pass changed the state while it was being copied, so another is due."""

    @property
    def can_save(self) -> bool:
        start = self._round.start
        return start.can_save and (start.is_folder_shared or not self._writer.is_sharded)

    def continue_with(self, writer: SnapshotWriter, every_seconds: float) -> None:
        self._writer = writer
        self._every_seconds = every_seconds

    def seconds_until_due(self) -> float:
        """Only the writer's clock counts."""
        if self.is_spoilt:
            return 0
        saves = self._round.link.saves
        if not (saves and self._round.is_writer and self.can_save):
            return math.inf
        # The last one is gone, or could not be finished.
        if saves.last_at == -math.inf and saves is not self._answered:
            return 0
        left = max(saves.last_at, self._begun_at) + self._every_seconds - time.monotonic()
        return max(left, 1 if saves.is_busy else 0)

    def note_sizes(self, common: Piece, own: Piece | None) -> None:
        self._sizes = {one.shard: self._writer.nbytes(one) for one in self._shares(common, own)}

    def _shares(self, common: Piece, own: Piece | None) -> list[Piece]:
        pieces = own if self._writer.is_primary else None, common if self._round.is_writer else None
        return [piece for piece in pieces if piece]

    def prepare(self) -> None:
        """Takes the first checkpoint's memory in the background, which is most of a copy's time."""
        has_begun = self._preparing or self._begun_at > -math.inf
        if has_begun or not (self._sizes and self.can_save):
            return

        def take_memory() -> None:
            for shard, nbytes in self._sizes.items():
                with contextlib.suppress(NoRoom), self._round.link.filling(nbytes) as file:
                    file.populate(self._round.link.heartbeat.note_copy)
                    self._files[shard] = file

        self._preparing = threading.Thread(target=take_memory, daemon=True)
        self._preparing.start()

    def begin(self, step: int) -> bool:
        """Waits for the last checkpoint, to use its memory again. Says if this rank has a share."""
        self.saved_step = step
        self.is_spoilt = False
        if not (self._round.is_writer or (self._writer.is_sharded and self._writer.is_primary)):
            return False
        reply = self._round.ask_storage(AwaitCheckpoints(step))
        if reply.error:
            self._files = {}  # the agent may still be reading those
        self._stored_frozen = reply.paths
        self._begun_at = time.monotonic()
        self._answered = self._round.link.saves
        return True

    def write(self, common: Piece, own: Piece | None, version: StateVersion) -> list[Copy]:
        copies = []
        rule = self._writer.for_storage(self._stored_frozen)
        if self._preparing:
            self._preparing.join()
        for piece in self._shares(common, own):
            older = self._files.pop(piece.shard, None)
            copies.append(self._writer.write(piece, version, rule, older, is_checkpoint=True))
            if not copies[-1].file.is_spilled:
                self._files[piece.shard] = copies[-1].file
        return copies
