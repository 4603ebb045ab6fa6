"""What the leader knows of the members at one instant."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from lockstep.protocol import Mark, RankStanding, Seat, Standing
from lockstep_api.roster import Roster, WorkerId

# How long a leaver that is still needed waits to hear of a successor, and then for it to be warm.
SUCCESSOR_NEWS_SECONDS = 2
OVERSTAY_SECONDS = 30


@dataclass(frozen=True)
class Crew:
    roster: Roster
    present: dict[WorkerId, Standing]
    unheard: bool
    """Whether the first call to some member is still under way."""
    unreachable: list[WorkerId]
    expects_successor: bool

    @cached_property
    def ranks(self) -> dict[Seat, RankStanding]:
        """In the order of the workers' indices, which is the order of ranks in a round."""
        return {
            Seat(worker, process, rank.ticket): rank
            for worker in sorted(self.present)
            for process, rank in enumerate(self.present[worker].ranks)
        }

    @cached_property
    def leavers(self) -> set[WorkerId]:
        listed = {member.id for member in self.roster.members if member.leaving}
        told = {id for id, standing in self.present.items() if standing.leaving_seconds is not None}
        leavers = told | (listed & self.present.keys())
        return set() if leavers and self._should_overstay(leavers) else leavers

    def _should_overstay(self, leavers: set[WorkerId]) -> bool:
        """Leavers train on until their successors are warm, if training would otherwise stop.

        Never when they alone hold the state: their grace period is then for saving it.
        """
        others = self.present.keys() - leavers - self.cold
        ranks = [self.ranks[seat] for seat in self.seats_of(others)]
        holders = (rank for rank in ranks if rank.state != "building" and not rank.parted)
        if not any(rank.mark or rank.step for rank in holders):
            return False
        relieved = {member.id for member in self.roster.members if member.relieved}
        in_time = all(
            (self.present[id].leaving_seconds or 0)
            < (OVERSTAY_SECONDS if id in relieved else SUCCESSOR_NEWS_SECONDS)
            for id in leavers
        )
        return in_time and len(others) < self.roster.quorum <= len(others) + len(leavers)

    @cached_property
    def cold(self) -> set[WorkerId]:
        """Newcomers that are still building for the first time."""
        ranks = self.ranks.items()
        return {seat.worker for seat, rank in ranks if rank.state == "building" and not rank.round}

    @cached_property
    def stayers(self) -> set[WorkerId]:
        return self.present.keys() - self.leavers

    @cached_property
    def ready(self) -> set[WorkerId]:
        """The stayers that could start a round now."""
        return self.stayers - {s.worker for s, rank in self.ranks.items() if rank.state != "ready"}

    @cached_property
    def absent(self) -> list[WorkerId]:
        return [member.id for member in self.roster.members if member.id not in self.present]

    @cached_property
    def all_know_of_abort(self) -> bool:
        return all(rank.aborted for rank in self.ranks.values() if rank.state == "seated")

    def seats_of(self, workers: set[WorkerId]) -> list[Seat]:
        return [seat for seat in self.ranks if seat.worker in workers]

    def furthest(self, seats: Iterable[Seat]) -> Mark | None:
        return max((mark for seat in seats if (mark := self.ranks[seat].mark)), default=None)

    def last_writer(self, seats: Iterable[Seat]) -> Seat:
        return max(seats, key=lambda seat: self.ranks[seat].last_wrote)

    def host_of(self, worker: WorkerId) -> str:
        address = next(member.address for member in self.roster.members if member.id == worker)
        return address.rpartition(":")[0].strip("[]")
