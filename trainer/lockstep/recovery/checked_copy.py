"""Keeps the last state that has passed the replica check, so that a mismatch can go back to it."""

import time

from lockstep.protocol.rank_messages import CheckPassed
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import StateVersion
from lockstep.recovery.context import RoundContext
from lockstep.recovery.snapshots import SHARE_IF_SPILLED, Copy, Piece, SnapshotWriter


class CheckedCopy:
    """Each worker keeps its own in its agent, and overwrites it after each check."""

    def __init__(self) -> None:
        self._files: dict[int | None, SharedFile] = {}
        self._rests_until = 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def write(
        self,
        round: RoundContext,
        writer: SnapshotWriter,
        pieces: tuple[Piece, Piece | None],
        version: StateVersion,
    ) -> list[Copy]:
        began = time.monotonic()
        common, own = pieces
        older, self._files = self._files, {}
        round.link.send(CheckPassed(version))
        copies = []
        for piece in filter(None, (common if round.is_first_in_worker else None, own)):
            file = older.pop(piece.shard, None)
            copies.append(
                writer.write(piece, version, writer.for_recovery(), file, is_checked=True)
            )
            self._files[piece.shard] = copies[-1].file
        if any(copy.file.is_spilled for copy in copies):
            self._rests_until = began + (time.monotonic() - began) / SHARE_IF_SPILLED
        return copies
