"""One worker's life: follow the leader until the job ends or this worker may leave.

WORKING -> LEAVING (on SIGTERM) -> STOPPING (its ranks exit) -> SENDING (its files)
-> ANNOUNCING -> DONE
"""

import enum
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from lockstep.agent.estimates import Estimates
from lockstep.agent.job_log import JobLog
from lockstep.agent.leader.leader import Leader
from lockstep.agent.ports import World
from lockstep.agent.supervisor import Supervisor
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import (
    AnyMessage,
    Hello,
    MemberState,
    Metrics,
    Order,
    Outcome,
    StorageStatus,
    Summary,
    WorkerStatus,
)
from lockstep.protocol.rank_messages import Notice, Put
from lockstep_api.job import Assignment
from lockstep_api.ledger import HEARTBEAT_TIMEOUT_SECONDS, Ledger
from lockstep_api.report import MAX_NOTICES, Report
from lockstep_api.results import FAILURE_PATIENCE_SECONDS, PATIENCE_SECONDS
from lockstep_api.roster import Member, Roster, WorkerId

log = logging.getLogger(__name__)

# While the operator keeps polling, the job is alive, and a successor is on its way.
_POLL_VALID_SECONDS = 4
_ANNOUNCE_SECONDS = 1


class State(enum.Enum):
    """ANNOUNCING: a leader stays until the others have heard how the job ended."""

    WORKING = enum.auto()
    LEAVING = enum.auto()
    STOPPING = enum.auto()
    SENDING = enum.auto()
    ANNOUNCING = enum.auto()
    DONE = enum.auto()


class Uplink(Protocol):
    """A connection from a leader."""

    def send(self, message: AnyMessage) -> None: ...


class Worker:
    """A worker's state machine. It owns its ranks' supervisor, and the leader if it leads."""

    def __init__(
        self,
        job: Assignment,
        id: WorkerId,
        world: World,
        clock: Clock,
        changed: Callable[[], None],
        node: str = "",
    ) -> None:
        """`changed` asks for a call of `heartbeat` soon."""
        self.job = job
        self.id = id
        self.node = node
        self._world = world
        self._results = world.results
        self._clock = clock
        self._changed = changed
        self._sending: Future[None] | None = None
        self.state = State.WORKING
        self._since = clock()
        self.leader: Leader | None = None
        self.summary = Summary(report=Report(job_uid=job.uid, keeps_results=True))
        self.ledger = Ledger()
        self.hang_timeout = self.step = 0
        self.peers_to_probe: list[Member] = []
        self.unreachable_peers: list[WorkerId] = []
        self._uplink: Uplink | None = None
        self._hello: Hello | None = None
        self._heard_at = self._polled_at = -math.inf
        self._leaving_since: float | None = None
        self._released = self._is_last_copy = False
        self._metrics: Metrics | None = None
        self._metrics_heard_at = 0.0
        self._estimates = Estimates(clock)
        self._notices: list[str] = []
        self._outcome: Outcome | None = None
        self._log = JobLog(clock)
        self.supervisor = Supervisor(self, id, world, clock)
        if world.gpu_trouble:
            self._notices.append(f"warning: worker {id[0]}: {world.gpu_trouble}")
            self.supervisor.await_move()

    def changed(self) -> None:
        self._changed()

    @property
    def heartbeat_timeout(self) -> int:
        if limits := self.summary.limits:
            return limits.heartbeat_timeout_seconds
        return int(self.job.spec.get("heartbeatTimeoutSeconds", HEARTBEAT_TIMEOUT_SECONDS))

    @property
    def may_move(self) -> bool:
        limits, failure = self.summary.limits, self.summary.report.last_failure
        if limits is None or self._leaving_since is not None:
            return bool(self.node)
        return bool(limits.may_move) and not (failure and failure.is_shared)

    def leave(self) -> None:
        if self.state is State.WORKING:
            log.info("asked to stop: leaving after the current step")
            self._leaving_since = self._polled_at = self._clock()
            self._enter(State.LEAVING)

    def _enter(self, state: State) -> None:
        self.state, self._since = state, self._clock()
        self.changed()

    def advance(self) -> None:
        if self.state in (State.WORKING, State.LEAVING) and self._may_stop():
            self._enter(State.STOPPING)
            self.supervisor.stop(
                save=self.job.durable and (self._is_last_copy or not self._released)
            )
        if self.state is State.STOPPING and self.supervisor.is_stopped:
            self._enter(State.SENDING)
            self._send_results(0 if self._leaving_since else FAILURE_PATIENCE_SECONDS)
        if self.state is State.SENDING and not self._is_sending:
            self._enter(State.ANNOUNCING)
        if self.state is State.ANNOUNCING:
            is_announced = self.leader is None or self.leader.is_announced()
            if is_announced or self._clock() - self._since >= _ANNOUNCE_SECONDS:
                self._enter(State.DONE)

    def _send_results(self, patience: float) -> None:
        self._sending = self._results.push(patience) if self._results else None

    @property
    def _is_sending(self) -> bool:
        return self._sending is not None and not self._sending.done()

    def _may_stop(self) -> bool:
        # Its release may come before its SIGTERM, and an exit before that would look like a crash.
        if self.summary.outcome or self.state is State.WORKING:
            return bool(self.summary.outcome)
        if self._released or self._uplink:
            return self._released
        member = self.supervisor.status()
        has_state = member.version or member.snapshots or member.state == MemberState.IN_ROUND
        return not (has_state and self._expects_successor())

    def _expects_successor(self) -> bool:
        return self._clock() - self._polled_at < _POLL_VALID_SECONDS

    def take_roster(self, roster: Roster) -> None:
        """Whoever is given the newest roster leads."""
        if self._hello and roster.generation < self._hello.generation:
            return
        self.leader = self.leader or Leader(
            self.job, self.id, self.summary, self._clock, self._expects_successor
        )
        self.leader.take(roster)

    def receive(self, message: AnyMessage, uplink: Uplink) -> bool:
        """False if this worker does not follow whoever is on that connection."""
        if isinstance(message, Hello):
            self._greet(message, uplink)
        if uplink is not self._uplink:
            return False
        self._heard_at = self._clock()
        if isinstance(message, Summary):
            if message.metrics != self.summary.metrics:
                self._metrics_heard_at = self._clock()
            self.summary, self.ledger = message, self.ledger.merged(message.report.ledger)
            self.hang_timeout = message.limits.hang_timeout_seconds if message.limits else 0
            self.step = message.metrics.progress.step if message.metrics else 0
            self._log.say(message.report)
            self._note_others(message)
        elif isinstance(message, Order):
            self.ledger.round = max(self.ledger.round, message.running)
            self._released |= message.is_released
            self._is_last_copy = message.is_last_copy
            self.peers_to_probe = message.probe
            if self._results:
                self._results.generation = max(self._results.generation, message.generation)
            self.supervisor.obey(message)
        elif isinstance(message, Put):
            self.supervisor.relay(message)
        self.advance()
        return True

    def _note_others(self, summary: Summary) -> None:
        memory, failure = self._world.memory, summary.report.last_failure
        memory.job_peak_bytes = summary.peak_bytes
        memory.has_run_out = failure is not None and failure.reason == "OOMKilled"
        if summary.is_uploading:
            self._world.run_folder.note_uploads_elsewhere()

    def _greet(self, hello: Hello, uplink: Uplink) -> None:
        for_me = (hello.job_uid, hello.to) == (self.job.uid, self.id)
        if not for_me or (self._hello and hello.generation < self._hello.generation):
            return
        self._hello = hello
        self._uplink = uplink
        snapshots = self._world.snapshots
        snapshots.endpoint = snapshots.endpoint._replace(host=hello.host)
        if self.leader and self.leader.generation < hello.generation:
            self.leader = None
        self.changed()

    def disconnected(self, uplink: Uplink) -> None:
        if uplink is self._uplink:
            self._uplink = None

    def hear(self, message: Metrics | Notice | Outcome | Put) -> None:
        """Takes what a rank says about the job as a whole."""
        if isinstance(message, Put):
            if self._uplink:
                self._uplink.send(message)
            return
        if isinstance(message, Metrics):
            self._estimates.add_to(message, self.summary.metrics, self._metrics_heard_at)
            before, self._metrics = self._metrics, message
            if (
                before
                and before.round == message.round
                and before.progress.step > before.first_step
            ):
                return  # the next heartbeat is soon enough
        elif isinstance(message, Notice) and message.text not in self._notices:
            self._notices = [*self._notices, message.text][-MAX_NOTICES:]
        elif isinstance(message, Outcome):
            self._outcome = message
            self._send_results(PATIENCE_SECONDS)
        self.changed()

    def heartbeat(self, *, routine: bool) -> None:
        self.supervisor.advance()
        if self._uplink:
            self._uplink.send(self._status(routine))
        self.advance()

    def _status(self, routine: bool) -> WorkerStatus:
        incidents = self.supervisor.failures.take(self.ledger)
        leaving = None if self._leaving_since is None else self._clock() - self._leaving_since
        self.ledger.has_files |= bool(self._results and self._results.has_files)
        return WorkerStatus(
            routine=routine,
            member=self.supervisor.status(),
            node=self.node,
            leaving_seconds=math.inf if self._released else leaving,
            ledger=self.ledger.model_copy(),
            incidents=incidents,
            metrics=self._metrics,
            notices=self._notices,
            unreachable_peers=self.unreachable_peers,
            # Until its results are out of this pod, the loss of the pod must not end the job.
            outcome=self.summary.outcome or (None if self._is_sending else self._outcome),
            results_trouble=self._results and self._results.trouble,
            peak_bytes=self._world.memory.peak_bytes,
            shortage=self._world.memory.shortage,
            gpu_trouble=self._world.gpu_trouble,
        )

    def is_warm(self) -> bool:
        return self.supervisor.is_warm

    def is_steady(self) -> bool:
        return self._uplink is not None and self.summary.report.phase == "Training"

    def report(self, by_operator: bool = False) -> Report:
        if by_operator:
            self._polled_at = self._clock()
        report = self.summary.report
        is_silent = self._clock() - self._heard_at >= self.heartbeat_timeout
        # The last save may end after the leader has gone.
        storage = self._world.run_folder.status or StorageStatus()
        saved = max(report.saved_step or 0, storage.saved_step)
        if saved or not self.job.is_script:
            report = report.model_copy(update={"saved_step": saved})
        if self._results and self._results.trouble:
            report = report.model_copy(update={"results_trouble": self._results.trouble})
        if self.summary.outcome:
            return report
        if self.state is State.DONE:
            report = report.model_copy(update={"phase": "Left", "reason": "Left", "message": ""})
        trouble = storage.trouble
        if trouble and self.state not in (State.WORKING, State.LEAVING):
            return report.model_copy(update={"reason": "StorageError", "message": trouble})
        if self.state is State.DONE:
            return report
        if not (self._hello and is_silent):
            return report
        leader = self._hello.leader
        return report.model_copy(
            update={
                "phase": "Recovering",
                "reason": "LeaderUnreachable",
                "message": f"no heartbeat from the leader, worker {leader[0]}",
                "unreachable": [leader],
            }
        )
