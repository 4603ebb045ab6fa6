"""What the leader knows of its connections, and what it sends over them."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import NamedTuple

from lockstep.agent.leader import partitions, planning
from lockstep.agent.leader.coordinator import Coordinator
from lockstep.agent.leader.decisions import Decision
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


class News(NamedTuple):
    """What the leader has to send."""

    orders: dict[WorkerId, Order]
    summary: Summary | None
    """For every member, after its order."""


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
        self.decision: Decision | None = None
        self._orders: dict[WorkerId, Order] = {}
        """The last that each connected member was sent."""
        self._askers: set[WorkerId] = set()
        """Those whose orders may have to change, even if the decision does not."""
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
        if self.decision is None:
            return [hello]
        order = self._orders[worker] = self.decision.order_for(worker, None)
        return [hello, self.summary, order]

    def receive(self, worker: WorkerId, status: WorkerStatus) -> bool:
        """Says whether `decide` should be called soon."""
        if (before := self._links.get(worker)) is None:
            return False
        self._coordinator.note(status)
        self._links[worker], self._heard_at[worker] = Link.UP, self._clock()
        self._statuses[worker] = status
        if before is not Link.UP or status.member.wanted_shards:
            self._askers.add(worker)
        return before is not Link.UP or not status.routine

    def lost(self, worker: WorkerId) -> None:
        """A connection has ended, or a call has failed."""
        if worker in self._links:
            self._links[worker] = Link.DOWN
            self._statuses.pop(worker, None)
        self._orders.pop(worker, None)

    def decide(self) -> News:
        """Call it on news, and at each heartbeat."""
        now = self._clock()
        before = self.summary
        view = self._view(now)
        decision = self._coordinator.decide(view)
        if decision and self._suspects_network(view):
            members = [member for member in self.roster.members if member.id in self._statuses]
            decision = dataclasses.replace(decision, probe=members)
        if decision and decision != self.decision:
            self.decision = decision
            self._askers.update(self._links)
        is_due = self.summary.report != before.report or now - self._told_at >= HEARTBEAT_SECONDS
        if is_due:
            self._told_at = now
        return News(self._new_orders(), self.summary if is_due else None)

    def _new_orders(self) -> dict[WorkerId, Order]:
        if self.decision is None:
            return {}
        askers, self._askers = self._askers, set()
        orders = {}
        for worker in sorted(askers):
            status = self._statuses.get(worker)
            order = self.decision.order_for(worker, status.member if status else None)
            if order != self._orders.get(worker):
                orders[worker] = self._orders[worker] = order
        return orders

    def is_announced(self) -> bool:
        """Whether the others no longer need this leader to learn how the job ended."""
        informed = all(status.outcome for status in self._statuses.values())
        are_unblocked = not self.decision or self.decision.unblock
        return not self.summary.outcome or (informed and are_unblocked)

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
            released=self.decision.released if self.decision else frozenset(),
        )
