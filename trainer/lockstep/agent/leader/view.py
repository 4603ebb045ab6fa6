"""What the leader knows of the workers at one instant."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from lockstep.protocol.messages import (
    Order,
    RankId,
    RankState,
    RankStatus,
    StateVersion,
    WorkerStatus,
)
from lockstep_api.roster import Roster, WorkerId

# How long a leaver that is still needed waits to hear of a successor, and then for it to be warm.
SUCCESSOR_NEWS_SECONDS = 2
OVERSTAY_SECONDS = 30


@dataclass(frozen=True)
class View:
    """The roster, with the last status of each member that is connected."""

    roster: Roster
    present: dict[WorkerId, WorkerStatus]
    unheard: bool
    """Whether the first call to some member is still under way."""
    unreachable: list[WorkerId]
    expects_successor: bool
    released: frozenset[WorkerId] = frozenset()

    @cached_property
    def ranks(self) -> dict[RankId, RankStatus]:
        """In the order of the workers' indices."""
        return {
            RankId(worker, process, rank.join_number): rank
            for worker in sorted(self.present)
            for process, rank in enumerate(self.present[worker].ranks)
        }

    @cached_property
    def in_round(self) -> dict[RankId, RankStatus]:
        return {id: rank for id, rank in self.ranks.items() if rank.state == RankState.IN_ROUND}

    def all_are_safe(self, order: Order, last_round: int) -> bool:
        """Whether every rank whose round `order` ends is past harm from an abort or a kill."""
        running = order.running, order.generation
        ended = [r for r in self.in_round.values() if (r.round, r.round_generation) != running]
        # One that has not heard of the last round may be entering it just now.
        last = last_round - bool(order.running)
        are_current = all(status.ledger.round >= last for status in self.present.values())
        return are_current and all(rank.aborted for rank in ended)

    @cached_property
    def leavers(self) -> set[WorkerId]:
        """Those that have been told to stop, and are to train no further."""
        listed = {member.id for member in self.roster.members if member.leaving}
        told = {id for id, status in self.present.items() if status.leaving_seconds is not None}
        leaving = told | (listed & self.present.keys())
        return leaving - self._still_needed(leaving) if leaving else leaving

    def _still_needed(self, leaving: set[WorkerId]) -> set[WorkerId]:
        """Leavers train on until their successors are warm, if training would otherwise stop.

        Never when they alone hold the state: their grace period is then for saving it.
        """
        others = self.present.keys() - leaving - self.cold
        ranks = (self.ranks[id] for id in self.ranks_of(others))
        if not any(rank.version for rank in ranks):
            return set()
        relieved = {member.id for member in self.roster.members if member.relieved}
        in_time = [
            id
            for id in leaving - self.released
            if (self.present[id].leaving_seconds or 0)
            < (OVERSTAY_SECONDS if id in relieved else SUCCESSOR_NEWS_SECONDS)
        ]
        replaced, missing = {index for index, _ in others}, self.roster.quorum - len(others)
        in_time.sort(key=lambda id: (id[0] in replaced, id))
        return set(in_time[:missing]) if 0 < missing <= len(in_time) else set()

    @cached_property
    def cold(self) -> set[WorkerId]:
        """Newcomers that are still building for the first time."""
        ranks = self.ranks.items()
        return {id.worker for id, r in ranks if r.state == RankState.BUILDING and not r.round}

    @cached_property
    def stayers(self) -> set[WorkerId]:
        return self.present.keys() - self.leavers

    @cached_property
    def ready(self) -> set[WorkerId]:
        """The stayers that could start a round now."""
        ranks = self.ranks.items()
        return self.stayers - {id.worker for id, rank in ranks if rank.state != RankState.READY}

    @cached_property
    def absent(self) -> list[WorkerId]:
        return [member.id for member in self.roster.members if member.id not in self.present]

    @property
    def holds_sections(self) -> bool:
        return any(rank.sections for rank in self.ranks.values())

    def has_restored(self, order: Order) -> bool:
        """Whether every member of that round has its state."""
        versions = (id in self.ranks and self.ranks[id].version for id in order.members)
        return all(one and one[2:] == (order.running, order.generation) for one in versions)

    @cached_property
    def veterans(self) -> set[WorkerId]:
        """The stayers that were in the last round."""
        last = max((rank.round for rank in self.ranks.values()), default=0)
        return self.stayers & {id.worker for id, r in self.ranks.items() if r.round == last > 0}

    @property
    def wanted_workers(self) -> int:
        return self.roster.workers or len(self.roster.members)

    def ranks_of(self, workers: set[WorkerId]) -> list[RankId]:
        return [id for id in self.ranks if id.worker in workers]

    def ready_among(self, ids: Iterable[RankId]) -> list[RankId]:
        return [id for id in ids if self.ranks[id].state == RankState.READY]

    def furthest(self, ids: Iterable[RankId]) -> StateVersion | None:
        return max((version for id in ids if (version := self.ranks[id].version)), default=None)

    def at_step(self, ids: Iterable[RankId], step: int) -> list[RankId]:
        return [id for id in ids if (v := self.ranks[id].version) and v.step == step]

    def last_writer(self, ids: Iterable[RankId]) -> RankId:
        return max(ids, key=lambda id: self.ranks[id].last_wrote)

    def host_of(self, worker: WorkerId) -> str:
        address = next(member.address for member in self.roster.members if member.id == worker)
        return address.rpartition(":")[0].strip("[]")
