"""Keeps one rank running, and its state alive, through one process after another.

    BUILDING -> READY -> IN_ROUND -> ABORTING -> READY                        in place
                                  -> HANDING_OVER -> HANDED_OVER -> EXITING   hand-over
                                     (with no state handed over)              checkpoint
    EXITING -> BACKING_OFF -> BUILDING

A rank that does not come back from ABORTING goes on to HANDING_OVER, and one that does not finish
that goes on to EXITING. A hung one passes through HUNG first, where its stack is read.
"""

import enum
import logging
from typing import Protocol

from lockstep.agent import hangs
from lockstep.agent.incidents import Incidents, cause_of_death
from lockstep.agent.timing import Clock
from lockstep.agent.ways import Participation, way_after
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import (
    Aborted,
    AnyMessage,
    Command,
    HandedOver,
    Join,
    Left,
    Order,
    Raised,
    RankId,
    RankState,
    RankStatus,
    Restored,
    Round,
    Start,
    StateOffer,
    StateVersion,
    StorageStatus,
)
from lockstep_api.job import Assignment
from lockstep_api.ledger import Failure, Ledger, Way
from lockstep_api.roster import WorkerId

log = logging.getLogger(__name__)

# A rank that only seems hung, in a collective of the recipe's own, comes back once aborted.
_LAST_CHANCE_SECONDS = {False: 0.5, True: 5}  # by whether it is on a GPU
_MAX_BACK_OFF_SECONDS = 30
_EXIT_SECONDS = 5
_SNAPSHOT_TRIES = 3


class State(enum.Enum):
    """Of a rank's current process."""

    BACKING_OFF = enum.auto()
    BUILDING = enum.auto()
    READY = enum.auto()
    IN_ROUND = enum.auto()
    ABORTING = enum.auto()
    HUNG = enum.auto()
    HANDING_OVER = enum.auto()
    HANDED_OVER = enum.auto()
    EXITING = enum.auto()
    STOPPED = enum.auto()


class Process(Protocol):
    """The rank's current process. It reports back through `hear`, `got_stack` and `exited`."""

    @property
    def heartbeat(self) -> Heartbeat: ...
    def start(self, *, from_snapshot: bool) -> None: ...
    def send(self, message: AnyMessage) -> None: ...
    def kill(self) -> None: ...
    def is_stopped(self) -> bool: ...
    def request_stack(self) -> None: ...
    def drop_snapshot(self) -> None: ...
    def serve_snapshot(self) -> tuple[int, str]:
        """The port and the token with which other ranks can read it."""


class Owner(Protocol):
    """The worker, which knows about the job as a whole."""

    ledger: Ledger
    hang_timeout: int
    step: int

    def hear(self, message: AnyMessage) -> None: ...
    def changed(self) -> None: ...


class RankSupervisor:
    """One rank's state machine. Every method returns at once."""

    def __init__(
        self,
        owner: Owner,
        job: Assignment,
        id: tuple[WorkerId, int],
        process: Process,
        clock: Clock,
    ) -> None:
        self._owner, self._job, self._process, self._clock = owner, job, process, clock
        self._worker, self._index = id
        self.state, self._since = State.BACKING_OFF, clock()
        self._status = RankStatus()
        self._part: Participation | None = None
        self._snapshot: StateVersion | None = None
        self._offer: StateOffer | None = None
        self._hang: str | None = None
        self._stop_by: float | None = None
        self._stops_once_ready = self._is_sharded = False
        self._writer: tuple[float, int, int] | None = None
        self._running_at = self._step_at = 0.0
        self._failed_builds = 0
        self.rank = self._worker[0] * job.processes + self._index
        self.incidents = Incidents()
        self.warm = False

    def _enter(self, state: State) -> None:
        self.state, self._since = state, self._clock()
        self._owner.changed()

    # From the leader.

    def obey(self, order: Order) -> None:
        if order.offer != self._offer:
            self._offer = order.offer
            self._pass_on_offer()
        me = RankId(self._worker, self._index, self._status.join_number)
        if self.state is State.READY and order.round and me in order.ranks:
            self._enter_round(order.round, order.ranks.index(me))
        elif self._worker in order.idle and self.state is State.READY:
            self._drop_state()
        if (part := self._part) is None:
            return
        if (part.round.number, part.round.generation) != (order.running, order.generation):
            self._end_round(part, order)
        elif order.pause and not part.planned_end:
            part.planned_end = True
            self._process.send(Command(verb="pause"))

    def _pass_on_offer(self) -> None:
        """Not after a failed build, whose cause may have been the memory that the state took."""
        is_first_build = self.state is State.BUILDING and self._failed_builds == 1
        if self._offer and is_first_build and not self._snapshot:
            self._process.send(self._offer)

    def _enter_round(self, round: Round, rank: int) -> None:
        status, self._part, self.rank = self._status, Participation(round), rank
        status.round, status.round_generation = round.number, round.generation
        status.round_size, status.error, status.hang = round.size, None, None
        status.rank = status.rank if round.transfer_only else rank
        status.last_wrote = round.number if round.writer == rank else status.last_wrote
        self._enter(State.IN_ROUND)
        self._process.send(Start(round=round, rank=rank, writer=self._writer))

    def _drop_state(self) -> None:
        """Or a later round could prefer it to a newer checkpoint."""
        if self._status.sections:
            self._drop_sections()
        elif self._status.version:
            self._status.version = None
            self._kill()

    def _drop_sections(self) -> None:
        self._status.sections, self._writer = [], None
        self._process.drop_snapshot()
        self._owner.changed()

    def _way(self, *, planned: bool) -> Way:
        return way_after(self._job, planned=planned, is_sharded=self._is_sharded)

    def _end_round(self, part: Participation, order: Order) -> None:
        part.all_are_safe, part.all_present = order.unblock, order.all_present
        way = self._way(planned=part.planned_end)
        if order.final and way == "handover":
            way = "inPlace"  # the process is about to exit, perhaps with a last checkpoint
        if self.state is State.IN_ROUND:
            if way == "checkpoint":
                self._discard()
            elif way == "handover":
                self._hand_over()
            elif part.join:
                self._become_ready(part.join)
            else:
                self._abort()
        self._break_off_if_allowed()

    def stop(self, *, save: bool) -> None:
        is_writer = self._status.last_wrote == self._status.round
        in_transit = self._snapshot or self.state is State.HANDING_OVER
        is_failing = self.state is State.BACKING_OFF
        self._stops_once_ready = bool(save and is_writer and in_transit and not is_failing)
        if self._stops_once_ready:
            return  # its next process writes the last checkpoint
        self._stop_by = self._clock() + _EXIT_SECONDS
        if self.state is State.BACKING_OFF:
            self._enter(State.STOPPED)
        elif self.state in (State.READY, State.IN_ROUND, State.ABORTING):
            self._process.send(Command(verb="saveAndStop" if save else "stop"))
            if self.state is State.IN_ROUND:
                self._abort()
        elif self.state not in (State.EXITING, State.STOPPED):
            self._kill()

    # The three ways.

    def _abort(self) -> None:
        self._enter(State.ABORTING)
        self._process.send(Command(verb="abort"))
        self._break_off_if_allowed()

    def _hand_over(self) -> None:
        if self._stop_by is not None:
            return  # it saves from a second thread, and is killed if it does not exit
        is_planned = self._part is not None and self._part.planned_end and not self._hang
        self._enter(State.HANDING_OVER)
        self._process.send(Command(verb="saveAndHandOver" if is_planned else "handOver"))

    def _discard(self) -> None:
        """It is asked first, or the death that ended the round could pass for this kill."""
        self._enter(State.HANDING_OVER)
        self._process.send(Command(verb="discard"))

    def _kill(self) -> None:
        if self.state not in (State.BACKING_OFF, State.STOPPED):
            self._enter(State.EXITING)
            self._process.kill()

    def _break_off_if_allowed(self) -> None:
        """On NCCL an abort or a kill can harm a neighbour's state, so it waits for the leader."""
        part = self._part
        if part and self._job.uses_gpus and not part.all_are_safe:
            return
        if self.state is State.HANDED_OVER:
            self._kill()
        elif self.state is State.ABORTING and part and not part.unblocked:
            if self._job.uses_gpus and not part.all_present:
                self._hand_over()
                return
            part.unblocked, self._since = True, self._clock()
            self._process.send(Command(verb="unblock"))

    def _is_safe(self) -> bool:
        part = self._part
        if self.state is State.ABORTING:
            return part is not None and part.acknowledged
        return self.state in (State.HANDED_OVER, State.EXITING)

    def _become_ready(self, join: Join) -> None:
        status, self._part, self._hang = self._status, None, None
        status.handed_over = self._snapshot is not None
        status.version, status.holds, self._is_sharded = join.version, [], join.is_sharded
        status.offer = join.offer
        status.join_number += 1
        self._failed_builds, self.warm = 0, True
        if self._snapshot:
            self._snapshot = None
            self._process.drop_snapshot()
        self._enter(State.READY)
        if self._stops_once_ready:
            self.stop(save=True)

    # From the process.

    def hear(self, message: AnyMessage) -> None:
        if self.state is State.EXITING:
            return
        match message:
            case Join():
                self._on_join(message)
            case Raised():
                self._on_raised(message)
            case HandedOver():
                self._on_handed_over(message)
            case Restored():
                self._on_restored(message)
            case Left() if self._part:
                self._part.has_left, self._status.error = True, message.error
                self._owner.changed()
            case Aborted() if self._part and message.round == self._part.round.number:
                self._part.acknowledged = True
                self._owner.changed()
            case StorageStatus():
                self._status.storage = message
                self._owner.changed()
            case _:
                self._owner.hear(message)

    def _on_join(self, join: Join) -> None:
        if self.state is State.IN_ROUND and (part := self._part):
            part.planned_end &= join.orderly
            if self._way(planned=part.planned_end) != "inPlace":
                part.join = join
                return
        if self.state in (State.BUILDING, State.IN_ROUND, State.ABORTING):
            self._become_ready(join)

    def _on_raised(self, raised: Raised) -> None:
        if not raised.blameless:
            self._record(raised.reason, raised.message, 1)
        else:
            self._status.error = raised.message or None
        if raised.exiting:
            self._enter(State.EXITING)

    def _on_restored(self, restored: Restored) -> None:
        status = self._status
        status.version, status.holds, status.shards = (
            restored.version,
            restored.holds,
            restored.shards,
        )
        # In any other state, its hand-over may be appending to the same memory.
        if restored.holds and self.state is State.IN_ROUND:
            self._drop_sections()

    def _on_handed_over(self, handed: HandedOver) -> None:
        status = self._status
        self._snapshot, status.version, status.holds = handed.version, handed.version, []
        if handed.sections:
            port, token = self._process.serve_snapshot()
            served = (
                one.model_copy(update={"port": port, "token": token}) for one in handed.sections
            )
            status.sections, self._writer = [*status.sections, *served], handed.writer
        if self.state is State.HANDING_OVER:
            self._enter(State.HANDED_OVER)
            self._break_off_if_allowed()

    def got_stack(self, stack: str) -> None:
        if self.state is not State.HUNG:
            return
        self._record("Hang", f"{stack}\n{self._hang}", None)
        is_building = self._process.heartbeat.activity == Activity.BUILDING
        if is_building or self._snapshot or self._way(planned=False) == "checkpoint":
            self._kill()
        else:
            self._hand_over()

    def exited(self, code: int, *, out_of_memory: bool, stack: str) -> None:
        if self.state is not State.EXITING and self._stop_by is None:
            reason, message = cause_of_death(code, out_of_memory=out_of_memory)
            self._record(reason, f"{stack}\n{message}", code)
        if self._failed_builds >= _SNAPSHOT_TRIES:
            self._snapshot = None  # loading it may be what kills the process
        status, self._part, self._hang = self._status, None, None
        status.version, status.holds = self._snapshot, []
        status.join_number += 1
        if (storage := status.storage) and self._stop_by is None:
            # If the state is sharded, no later process may be there to say why it is unsaved.
            trouble = storage.trouble if status.sections else None
            kept = {"begun_step": storage.saved_step, "busy": False, "trouble": trouble}
            status.storage = storage.model_copy(update=kept)
        if not (self._snapshot or status.sections):
            self._process.drop_snapshot()  # it may have died half way through one
        self._enter(State.BACKING_OFF if self._stop_by is None else State.STOPPED)
        if self._stops_once_ready and (self._failed_builds or not self._snapshot):
            self.stop(save=False)
        self._start_if_due()

    def _record(self, reason: str, message: str, exit_code: int | None) -> None:
        failure = Failure(
            worker=self._worker[0],
            rank=self.rank,
            reason=reason,
            exit_code=exit_code,
            message=message,
        )
        round = self._part.round.number if self._part else self._owner.ledger.round
        self.incidents.add(failure, round, self._process.heartbeat.step)
        self.warm = True  # or nobody would ever ask about the failure
        self._owner.changed()

    # From the clock.

    def tick(self) -> None:
        """Call a few times a second."""
        now = self._clock()
        if self.state in (State.BACKING_OFF, State.STOPPED):
            self._start_if_due()
        elif self._stop_by is not None:
            storage = self._status.storage
            # A process that is on its way out limits its own saving and exit handlers.
            is_exiting = self._process.heartbeat.activity == Activity.EXITING
            if ((storage and storage.busy) or is_exiting) and not self._process.is_stopped():
                self._stop_by = now + _EXIT_SECONDS
            elif now >= self._stop_by:
                self._kill()
        elif self.state is State.EXITING:
            if now - self._since >= _EXIT_SECONDS:
                self._kill()  # an exit handler that holds the GIL keeps its own timer from firing
        elif self.state not in (State.HUNG, State.HANDED_OVER):
            self._running_at = self._running_at if self._process.is_stopped() else now
            self._check_deadlines(now)

    def _start_if_due(self) -> None:
        """After a failed build it also waits until that is counted, so the budget bounds tries."""
        if self.state is not State.BACKING_OFF:
            return
        if failed := self._failed_builds:
            delay = min(2 ** min(failed - 1, 16) - 1, _MAX_BACK_OFF_SECONDS)
            if self.incidents.uncounted or self._clock() - self._since < delay:
                return
        self._failed_builds += 1  # until it joins
        self._running_at = self._clock()
        self._enter(State.BUILDING)
        self._process.start(from_snapshot=self._snapshot is not None)
        self._pass_on_offer()

    def _check_deadlines(self, now: float) -> None:
        beat, stopped = self._process.heartbeat, now - self._running_at
        if self.state is State.HANDING_OVER:
            if hangs.missed_handover(beat, now, self._since, is_hung=bool(self._hang)):
                log.warning("rank %d could not hand its state over", self.rank)
                self._kill()
                return
            if self._hang or (beat.copied_at and not stopped):
                return
        elif self.state is State.ABORTING and (part := self._part):
            owed_since = self._since if part.unblocked or not part.acknowledged else now
            if hangs.missed_abort(beat, now, owed_since):
                log.warning("rank %d is stuck in an aborted collective: handing over", self.rank)
                self._hand_over()
                return
        step = self._owner.step if beat.activity == Activity.BUILDING else beat.step
        vitals = hangs.Vitals(Activity(beat.activity), step, now - beat.beat_at, stopped)
        if problem := hangs.hang(vitals, self._owner.hang_timeout):
            self._on_hang(problem, now - self._since, is_stopped=stopped >= 1)

    def _on_hang(self, problem: str, waited: float, *, is_stopped: bool) -> None:
        aborts = self._way(planned=False) == "inPlace"
        if self.state is State.IN_ROUND and aborts and self._part and not is_stopped:
            self._part.has_left, self._status.hang = True, problem
            self._abort()
        elif (
            self.state is not State.ABORTING
            or is_stopped
            or waited >= _LAST_CHANCE_SECONDS[self._job.uses_gpus]
        ):
            self._hang = problem
            self._enter(State.HUNG)
            self._process.request_stack()

    # To the leader.

    def relay(self, message: AnyMessage) -> None:
        if self.state is State.IN_ROUND:
            self._process.send(message)

    @property
    def is_stopped(self) -> bool:
        return self.state is State.STOPPED

    @property
    def storage(self) -> StorageStatus:
        return self._status.storage or StorageStatus()

    @property
    def work_seconds(self) -> float:
        return self._process.heartbeat.work_seconds

    def status(self) -> RankStatus:
        beat, now, part = self._process.heartbeat, self._clock(), self._part
        self._step_at = max(self._step_at, beat.step_at)
        is_waiting = part is not None and beat.activity == Activity.WAITING_FOR_PEERS
        idle = RankState.READY if self.state is State.READY else RankState.BUILDING
        current = {
            "state": RankState.IN_ROUND if part else idle,
            "has_left": part is not None and (part.has_left or self.state is not State.IN_ROUND),
            "aborted": part is not None and self._is_safe(),
            "step": beat.step,
            "work_seconds": beat.work_seconds,
            "seconds_waiting": now - beat.beat_at if is_waiting else 0,
            "seconds_waiting_for_storage": (
                now - beat.beat_at if beat.activity == Activity.WAITING_FOR_STORAGE else 0
            ),
            "seconds_since_step": now - self._step_at if self._step_at else None,
        }
        return self._status.model_copy(update=current)
