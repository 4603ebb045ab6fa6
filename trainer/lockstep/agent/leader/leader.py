"""What the leader knows of its connections, and what it sends over them."""

import enum
import math
from collections.abc import Callable

from lockstep.agent.leader import partitions, planning
from lockstep.agent.leader.coordinator import Coordinator
from lockstep.agent.leader.view import View
from lockstep.agent.timing import HEARTBEAT_SECONDS, Clock
from lockstep.protocol.messages import AnyMessage, Hello, Order, Summary, WorkerStatus
from lockstep_api.job import Assignment
from lockstep_api.roster import Roster, WorkerId


class Link(enum.Enum):
    """The leader's connection to one member."""

    FIRST_CALL = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()


class Leader:
    """The leader's state machine: a `Link` for each member, and the coordinator that they feed."""

    roster: Roster

    def __init__(
        self,
        job: Assignment,
        me: WorkerId,
        last_summary: Summary,
        clock: Clock,
        expects_successor: Callable[[], bool],
    ) -> None:
        self._uid, self._me, self._clock = job.uid, me, clock
        self._expects_successor = expects_successor
        self._coordinator = Coordinator(last_summary, job, clock)
        self._links: dict[WorkerId, Link] = {}
        self._heard_at: dict[WorkerId, float] = {}
        self._statuses: dict[WorkerId, WorkerStatus] = {}
        self._order: Order | None = None
        self._told_at = -HEARTBEAT_SECONDS

    @property
    def generation(self) -> int:
        return self.roster.generation

    @property
    def summary(self) -> Summary:
        return self._coordinator.summary

    @property
    def heartbeat_timeout(self) -> int:
        return self.roster.limits.heartbeat_timeout_seconds

    def take(self, roster: Roster) -> None:
        self.roster = roster
        for member in roster.members:
            # A new leader does not wait for a call to someone who is known to be silent.
            if member.awaited_until and member.id not in self._links:
                self._links[member.id] = Link.DOWN
                self._heard_at[member.id] = -math.inf
        members = [member.id for member in roster.members]
        self._links = {id: self._links.get(id, Link.FIRST_CALL) for id in members}
        self._heard_at = {id: self._heard_at.get(id, self._clock()) for id in members}
        self._statuses = {id: self._statuses[id] for id in members if id in self._statuses}

    def greeting(self, worker: WorkerId) -> list[AnyMessage]:
        """The first messages on a new connection. A worker needs the ledger before any order."""
        host = planning.host_of(self.roster, worker)
        hello = Hello(
            job_uid=self._uid, generation=self.generation, leader=self._me, to=worker, host=host
        )
        return [hello, self.summary, self._order] if self._order else [hello]

    def receive(self, worker: WorkerId, status: WorkerStatus) -> bool:
        """Says whether `decide` should be called soon."""
        if (before := self._links.get(worker)) is None:
            return False
        self._coordinator.note(status)
        self._links[worker], self._heard_at[worker] = Link.UP, self._clock()
        self._statuses[worker] = status
        return before is not Link.UP or not status.routine

    def lost(self, worker: WorkerId) -> None:
        """A connection has ended, or a call has failed."""
        if worker in self._links:
            self._links[worker] = Link.DOWN
            self._statuses.pop(worker, None)

    def decide(self) -> list[AnyMessage]:
        """What to send to every member. Call it on news, and at each heartbeat."""
        now, before, messages = self._clock(), self.summary, list[AnyMessage]()
        view = self._view(now)
        order = self._coordinator.decide(view)
        if order and self._suspects_network(view):
            members = [member for member in self.roster.members if member.id in self._statuses]
            order = order.model_copy(update={"probe": members})
        if order and order != self._order:
            messages.append(order)
            self._order = order
        if self.summary.report != before.report or now - self._told_at >= HEARTBEAT_SECONDS:
            messages.append(self.summary)
            self._told_at = now
        return messages

    def is_announced(self) -> bool:
        """Whether the others no longer need this leader to learn how the job ended."""
        informed = all(status.outcome for status in self._statuses.values())
        return not self.summary.outcome or (informed and (not self._order or self._order.unblock))

    def _suspects_network(self, view: View) -> bool:
        is_partitioned = len(view.present) < len(self._statuses)
        waits = (member.seconds_waiting for member in view.members.values())
        is_stuck = max(waits, default=0) >= self.heartbeat_timeout
        return is_partitioned or is_stuck or self._coordinator.breaks_without_cause

    def _view(self, now: float) -> View:
        left_out = partitions.to_leave_out(self._statuses, self._me)
        silent = {id for id, at in self._heard_at.items() if now - at >= self.heartbeat_timeout}
        return View(
            roster=self.roster,
            present={id: status for id, status in self._statuses.items() if id not in left_out},
            unheard=Link.FIRST_CALL in self._links.values(),
            unreachable=sorted(silent | left_out),
            expects_successor=self._expects_successor(),
            released=frozenset(self._order.released if self._order else ()),
        )
