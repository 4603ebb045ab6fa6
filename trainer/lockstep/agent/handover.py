"""Chooses the ranks that write their state to the worker's cache, so that it outlives them."""

from collections.abc import Sequence

from lockstep.agent.ports import Snapshots
from lockstep.agent.rank import Rank, State
from lockstep.protocol.rank_messages import WriteSnapshot
from lockstep.protocol.snapshots import Snapshot, StateVersion


class Handover:
    """A worker holds one copy of a replicated state, however many ranks it has."""

    def __init__(self, cache: Snapshots) -> None:
        self._cache = cache
        self._common_asked: StateVersion | None = None

    @property
    def replicated(self) -> Snapshot | None:
        """The furthest snapshot of a replicated state."""
        held = (one for one in self._cache.held if not one.shards)
        return max(held, key=lambda one: one.version, default=None)

    def advance(
        self,
        ranks: Sequence[Rank],
        wanted: StateVersion | None,
        stored_frozen: list[str] | None,
        *,
        is_planned: bool,
    ) -> bool:
        """Says whether all is written. `wanted` is a state that a rank which stays has to write.

        After a fault, a sharded state is not asked for. Its second copies are complete already,
        and reading a device that is stuck behind a collective could take for ever.
        """
        if any(rank.state is State.FREEZING for rank in ranks):
            return False
        for rank in ranks:
            is_due = rank.is_sharded and is_planned and rank.state is State.FROZEN
            if is_due and rank.version and not rank.has_written:
                with_common = rank.version != self._common_asked
                self._common_asked = rank.version
                rank.write_snapshot(WriteSnapshot(with_common, stored_frozen))
        if any(rank.is_writing for rank in ranks):
            return False
        return not self._ask_furthest(ranks, wanted, stored_frozen)

    def _ask_furthest(
        self, ranks: Sequence[Rank], wanted: StateVersion | None, stored_frozen: list[str] | None
    ) -> bool:
        held = self.replicated
        if held:
            self._cache.drop(lambda one: not one.shards and one.version < held.version)
            for rank in ranks:
                rank.has_written &= rank.version != held.version
        offers = [
            (rank.version, rank)
            for rank in ranks
            if rank.version and not rank.is_sharded and (not held or rank.version > held.version)
            if rank.state is State.FROZEN or (rank.state is State.READY and rank.version == wanted)
        ]
        for _, rank in sorted(offers, key=lambda offer: offer[0], reverse=True):
            if not rank.has_written:
                rank.write_snapshot(WriteSnapshot(stored_frozen=stored_frozen))
                return True
            if rank.state is State.READY:
                rank.kill()  # or the job would wait for ever for a state that it cannot write
        return False
