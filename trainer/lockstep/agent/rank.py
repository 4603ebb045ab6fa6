"""One training process, from its start to its exit, and its way out of a round.

    BUILDING -> READY -> IN_ROUND -> ABORTING -> READY                   in place
                                  -> FREEZING -> FROZEN -> EXITING       hand-over, or checkpoint

A script's process begins IN_ROUND. A rank that does not come back from ABORTING goes on to
FREEZING, and one that does not answer there to EXITING. A hung one first passes through HUNG,
where its stack is read.
"""

import enum
import logging
from typing import Literal

from lockstep.agent import hangs
from lockstep.agent.ports import Process
from lockstep.agent.timing import Clock
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.rank_messages import Command, Exiting, Join, Reported, WriteSnapshot
from lockstep.protocol.snapshots import StateVersion
from lockstep_api.job import Assignment
from lockstep_api.ledger import Way

log = logging.getLogger(__name__)

EXIT_SECONDS = 5
"""For a process that is ending by itself: to run its exit handlers, and show its exit code."""
# A rank that only seems hung, in a collective of the recipe's own, comes back once aborted.
_LAST_CHANCE_SECONDS = {False: 0.5, True: 5}  # by whether it is on a GPU


class State(enum.Enum):
    """FROZEN: it commits nothing more, and waits for its state to be taken or for its end."""

    BUILDING = enum.auto()
    READY = enum.auto()
    IN_ROUND = enum.auto()
    ABORTING = enum.auto()
    HUNG = enum.auto()
    FREEZING = enum.auto()
    FROZEN = enum.auto()
    EXITING = enum.auto()
    GONE = enum.auto()


def way_after(job: Assignment, *, planned: bool, is_sharded: bool = False) -> Way:
    """How ranks leave a round. `planned`: it ended between two steps, with no collective."""
    if job.is_script:
        return "handover"  # its process group is its own, and cannot be formed again
    setting = job.spec["train"].get("recovery", "live")
    if is_sharded:
        return "checkpoint" if setting == "checkpoint" and not planned else "handover"
    if setting == "inPlace" or (planned and not job.uses_gpus):
        return "inPlace"
    if planned or setting == "handover":
        return "handover"
    if setting == "checkpoint":
        return "checkpoint"
    # An abort has not yet been tested on real NCCL.
    return "handover" if job.uses_gpus else "inPlace"


class Rank:
    """What is known of one process. Every method returns at once."""

    def __init__(
        self, process: Process, local_rank: int | None, number: int | None, clock: Clock
    ) -> None:
        self.process = process
        self.local_rank = local_rank
        """None for a process that the agent did not start itself."""
        self.number = number
        """Its rank in the job. None for a command that starts several ranks."""
        self._clock = clock
        self.state = State.BUILDING
        self.is_in_round = False
        self.version: StateVersion | None = None
        """The state in it. Only a replicated one counts before it is frozen."""
        self.has_joined = False
        self.is_automatic = False
        """It has joined by `autoResume`."""
        self.has_launched = False
        """It is a command whose launcher has left its ranks to the agent."""
        self.is_sharded = False
        self.is_restored = False
        self.has_left = False
        self.has_acknowledged = False
        self.has_hung_up = False
        self.is_excused = False
        """Its exit is no failure, since the agent has caused it or knows its cause."""
        self.pending_join: Join | None = None
        """Its offer for the next round, until the leader has said how this one ends."""
        self.exiting: Exiting | None = None
        self.exit_code: int | None = None
        self.reported = Reported()
        self.hang: str | None = None
        self.suspected_hang: str | None = None
        """Why its round was aborted, in case it was only waiting in a collective."""
        self.has_written = False
        self._writing_since: float | None = None
        self._since = clock()
        self._running_at = clock()
        self._is_unblocked = False
        self._kill_at: float | None = None

    def enter(self, state: State) -> None:
        self.state = state
        self._since = self._clock()

    def _command(self, verb: Literal["abort", "unblock", "freeze", "discard", "stop"]) -> None:
        self.process.send(Command(verb))

    @property
    def beat(self) -> Heartbeat:
        return self.process.heartbeat or Heartbeat()

    @property
    def is_alive(self) -> bool:
        return self.state is not State.GONE

    @property
    def has_succeeded(self) -> bool:
        """Whether its script has come to its end with no error."""
        return self.exiting is not None and self.exiting.error is None

    @property
    def is_writing(self) -> bool:
        return self._writing_since is not None

    @property
    def seconds_in_state(self) -> float:
        return self._clock() - self._since

    @property
    def silent_seconds(self) -> float:
        """The same, but since its last progress with a copy."""
        return self._clock() - max(self._since, self.beat.copied_at)

    def enter_round(self, number: int | None) -> None:
        self.number = number
        self.is_in_round = True
        self.is_restored = False
        self.has_left = False
        self.has_acknowledged = False
        self.suspected_hang = None
        self._is_unblocked = False
        self.has_written = False
        self.enter(State.IN_ROUND)

    def become_ready(self, join: Join) -> None:
        self.version = join.version
        self.is_in_round = False
        self.pending_join = None
        self.enter(State.READY)

    # Ways out of a round.

    def leave_round(self, way: Way) -> None:
        if way != "inPlace":
            self.freeze(keeps_state=way == "handover")
        elif self.pending_join:
            self.become_ready(self.pending_join)
        else:
            self.abort()

    def abort(self) -> None:
        self.enter(State.ABORTING)
        self._command("abort")

    def unblock(self) -> None:
        if not self._is_unblocked:
            self._is_unblocked = True
            self._since = self._clock()
            self._command("unblock")

    def freeze(self, *, keeps_state: bool = True) -> None:
        """Even with nothing to keep it is asked first, or its own death could pass for a kill."""
        if not self.has_joined:
            self.enter(State.FROZEN)
            return
        self.enter(State.FREEZING)
        self._command("freeze" if keeps_state else "discard")

    def write_snapshot(self, request: WriteSnapshot) -> None:
        self._writing_since = self._clock()
        self.has_written = True
        self.process.send(request)

    def note_written(self) -> None:
        self._writing_since = None

    # Ways to end.

    def await_exit(self, seconds: float | None = EXIT_SECONDS) -> None:
        """It is killed if it takes longer than that."""
        self.version = None
        self._writing_since = None
        self._kill_at = None if seconds is None else self._clock() + seconds
        self.enter(State.EXITING)

    def stop(self, seconds: float | None = EXIT_SECONDS) -> None:
        """Lets it exit by itself."""
        self._command("stop")
        self.await_exit(seconds)

    def terminate(self, seconds: float) -> None:
        self.is_excused = True
        self.process.terminate()
        self.await_exit(seconds)

    def kill(self) -> None:
        # One that has hung up without a word is dying, and its exit code will say of what.
        self.is_excused |= not self.has_hung_up
        self.process.kill()
        self.await_exit(None)

    def limit_exit(self) -> None:
        if self._kill_at is None:
            self._kill_at = self._clock() + EXIT_SECONDS

    def note_exit(self, code: int | None) -> None:
        self.exit_code = code
        self.await_exit(None)
        self.enter(State.GONE)

    # Deadlines.

    def vitals(self, job: hangs.JobProgress) -> hangs.Vitals:
        now = self._clock()
        return hangs.vitals_of(self.process.heartbeat, job, now, now - self._running_at)

    def look(self) -> None:
        """Call it before `vitals`, a few times a second."""
        if not self.process.is_stopped():
            self._running_at = self._clock()

    def check_exit(self, *, is_patient: bool) -> None:
        """With patience, a process that is on its way out limits its own exit handlers."""
        now = self._clock()
        is_busy = (
            is_patient and self.beat.activity == Activity.EXITING and now - self._running_at < 1
        )
        if self._kill_at is not None and now >= self._kill_at and not is_busy:
            self.kill()

    def check_progress(
        self, vitals: hangs.Vitals, step: int, timeout: int, *, may_abort: bool, on_gpu: bool
    ) -> None:
        now = self._clock()
        if self.state is State.FREEZING or self._writing_since is not None:
            asked_at = self._writing_since or self._since
            is_hung = bool(self.hang)
            if hangs.missed_handover(
                self.beat, vitals.activity, now, asked_at, is_hung=is_hung, on_gpu=on_gpu
            ):
                log.warning("rank %s could not hand its state over", self.number)
                self.kill()
                return
            if is_hung or (self.beat.copied_at >= asked_at and not vitals.stopped_seconds):
                return
        elif self.state in (State.HUNG, State.FROZEN):
            return
        elif self.state is State.ABORTING:
            owed_since = self._since if self._is_unblocked or not self.has_acknowledged else now
            if hangs.missed_abort(self.beat, now, owed_since):
                log.warning("rank %s is stuck in an aborted collective: handing over", self.number)
                self.freeze()
                return
        if problem := hangs.hang(vitals, step, timeout):
            is_stopped = vitals.stopped_seconds >= 1
            if self.state is State.IN_ROUND and may_abort and not is_stopped:
                self.has_left = True
                self.suspected_hang = problem
                self.abort()
            elif (
                self.state is not State.ABORTING
                or is_stopped
                or self.seconds_in_state >= _LAST_CHANCE_SECONDS[on_gpu]
            ):
                self.hang = problem
                self._writing_since = None
                self.has_written = False
                self.enter(State.HUNG)
                self.process.request_stack()
