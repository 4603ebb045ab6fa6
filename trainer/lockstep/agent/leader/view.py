"""What the leader knows of the workers at one instant."""

from dataclasses import dataclass
from functools import cached_property

from lockstep.agent.leader.decisions import Decision, MemberId
from lockstep.protocol.messages import MemberState, MemberStatus, WorkerStatus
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
    def members(self) -> dict[WorkerId, MemberStatus]:
        """In the order of the workers' indices."""
        return {worker: self.present[worker].member for worker in sorted(self.present)}

    def status_of(self, id: MemberId) -> MemberStatus | None:
        """None if that worker is absent, or has withdrawn its offer since."""
        member = self.members.get(id.worker)
        return member if member and member.join_number == id.join_number else None

    def in_state(self, state: MemberState) -> set[WorkerId]:
        return {worker for worker, member in self.members.items() if member.state == state}

    @cached_property
    def in_round(self) -> list[MemberStatus]:
        return [one for one in self.members.values() if one.state == MemberState.IN_ROUND]

    def all_are_safe(self, order: Decision, last_round: int) -> bool:
        """Whether every rank whose round `order` ends is past harm from an abort or a kill."""
        ended = [one for one in self.in_round if (one.round, one.round_generation) != order.origin]
        # One that has not heard of the last round may be entering it just now.
        last = last_round - bool(order.running)
        are_current = all(status.ledger.round >= last for status in self.present.values())
        return are_current and all(member.is_safe for member in ended)

    def has_restored(self, order: Decision) -> bool:
        """Whether every member of that round has its state."""
        members = list(map(self.status_of, order.members))
        return bool(members) and all(
            one and one.round == order.running and one.is_restored for one in members
        )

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
        members = [self.members[worker] for worker in others]
        if not any(m.version or m.snapshots or m.shards or m.is_restored for m in members):
            return set()
        relieved = {member.id for member in self.roster.members if member.relieved}
        faulty = {member.id for member in self.roster.members if member.is_faulty}
        in_time = [
            id
            for id in leaving - self.released - faulty
            if (self.present[id].leaving_seconds or 0)
            < (OVERSTAY_SECONDS if id in relieved else SUCCESSOR_NEWS_SECONDS)
        ]
        replaced = {index for index, _ in others}
        missing = self.roster.quorum - len(others)
        in_time.sort(key=lambda id: (id[0] in replaced, id))
        return set(in_time[:missing]) if 0 < missing <= len(in_time) else set()

    @cached_property
    def cold(self) -> set[WorkerId]:
        """Newcomers that are still building for the first time."""
        return {one for one in self.in_state(MemberState.BUILDING) if not self.members[one].round}

    @cached_property
    def remaining(self) -> set[WorkerId]:
        """Those that are not leaving."""
        return self.present.keys() - self.leavers

    @cached_property
    def ready(self) -> set[WorkerId]:
        """The remaining workers that could start a round now."""
        return self.remaining & self.in_state(MemberState.READY)

    @cached_property
    def absent(self) -> list[WorkerId]:
        return [member.id for member in self.roster.members if member.id not in self.present]

    @cached_property
    def previous_members(self) -> set[WorkerId]:
        """The remaining workers that were in the last round."""
        last = max((member.round for member in self.members.values()), default=0)
        return {one for one in self.remaining if self.members[one].round == last > 0}

    @property
    def wanted_workers(self) -> int:
        return self.roster.workers or len(self.roster.members)

    @property
    def quorum(self) -> int:
        return max(self.roster.quorum, 1)

    @property
    def saved_step(self) -> int:
        return max(
            (one.storage.saved_step for one in self.members.values() if one.storage), default=0
        )

    @property
    def begun_step(self) -> int:
        return max(
            (one.storage.begun_step for one in self.members.values() if one.storage), default=0
        )

    def last_writer(self, workers: list[WorkerId]) -> WorkerId:
        return max(workers, key=lambda worker: self.members[worker].last_wrote)
