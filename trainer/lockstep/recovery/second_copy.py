"""Keeps a recent copy of each rank's share of a sharded state: at its agent, and on another node.

A rank has two slots, and writes to them in turn. It overwrites the older only once all ranks have
said that the newer is complete. So there is always a step to which all of them can go back.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future

from lockstep.notices import warn
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.rank_messages import Replicate, Reply, Withdrawn
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import StateVersion
from lockstep.recovery import holders
from lockstep.recovery.context import RoundContext
from lockstep.recovery.snapshots import SHARE_IF_SPILLED, Copy, Piece, SnapshotWriter

_FAILURES_TO_WARN = 3


class SecondCopy:
    """One round's copies. What all ranks hold alike stays with each worker, and is not sent."""

    def __init__(self, round: RoundContext, writer: SnapshotWriter, shards: list[int]) -> None:
        self._round = round
        self._link = round.link
        self.redirect(writer, shards)
        self._files: dict[str, SharedFile] = {}
        self._slot = 0
        self._part_id = ""
        self._failures = 0
        self._rests_until = 0.0
        self._version: StateVersion | None = None
        self._on_complete: Callable[[], None] = lambda: None
        self.sent: Future[Reply] | None = None
        """The newest copy's way to the holder. None if it could not be written."""

    def redirect(self, writer: SnapshotWriter, shards: list[int]) -> None:
        """For the next copy. `shards` has the part that each rank holds."""
        self._writer = writer
        locations = self._round.locations
        places = zip(locations, shards, strict=True)
        ranks = [holders.Location(one.node, one.agent.token, shard) for one, shard in places]
        holder = holders.choose(ranks).get(self._round.place.rank)
        self._holder = None if holder is None else locations[holder].agent

    def begin(self, version: StateVersion, *, keeps_last: bool) -> bool:
        """False if that state has its copy already.

        Unless `keeps_last`, some rank has failed to write the last copy, which is then replaced.
        """
        if keeps_last and version == self._version:
            return False
        self._slot ^= keeps_last
        self._version = version
        self.sent = None
        return True

    def on_complete(self, action: Callable[[], None]) -> None:
        """Calls it once the holder has a copy, or this rank's own agent if there is no holder."""
        self._on_complete = action

    def _note_sent(self, sent: "Future[Reply]") -> None:
        if not sent.result().error:
            action, self._on_complete = self._on_complete, lambda: None
            action()

    def write(self, common: Piece, own: Piece, version: StateVersion) -> list[Copy]:
        began = time.monotonic()
        copies = []
        rule = self._writer.for_recovery()
        for piece in [common] * self._round.is_first_in_worker + [own]:
            rank = self._round.place.rank
            id = f"{version.round}.{version.generation}-{rank}-{piece is own}-{self._slot}"
            self._link.send(Withdrawn(id))
            copies.append(self._writer.write(piece, version, rule, self._files.pop(id, None), id))
            self._files[id] = copies[-1].file
        self._part_id = id
        if any(copy.file.is_spilled for copy in copies):
            self._rests_until = began + (time.monotonic() - began) / SHARE_IF_SPILLED
        return copies

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def send(self) -> None:
        """Once the agent has been given what `write` returned."""
        if self._holder:
            self.sent = self._link.request(Replicate(self._part_id, self._holder))
        else:
            (sent := Future[Reply]()).set_result(Reply())
            self.sent = sent
        self.sent.add_done_callback(self._note_sent)

    def is_complete(self, *, waits: bool) -> bool:
        """Whether the holder has the newest copy. If sending it has failed, that is tried again."""
        if self.sent and waits:
            self._round.wait(self.sent, Activity.WAITING_FOR_TRANSFER)
        if not (self.sent and self.sent.done()):
            return False
        if error := self.sent.result().error:
            self._failures += 1
            if self._failures == _FAILURES_TO_WARN:
                warn(f"the second copy is out of date, so a fault would lose more steps: {error}")
            self.send()
            return False
        self._failures = 0
        return True
