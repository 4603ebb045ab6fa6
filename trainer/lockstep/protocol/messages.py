"""What the agents and their leader say to each other: one JSON object a line.

The messages state how things are, not what changed. So a new leader needs no history, and a lost
connection loses nothing.
"""

import enum
import functools
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from lockstep.protocol.rank_messages import Put
from lockstep.protocol.snapshots import Endpoint, Snapshot, StateVersion
from lockstep_api.base import Record
from lockstep_api.ledger import Failure, Ledger, Limits
from lockstep_api.report import Report
from lockstep_api.roster import Member, WorkerId
from lockstep_api.status import Progress
from lockstep_api.text import Message

MAX_LINE_BYTES = 4 * 1024 * 1024


class Place(NamedTuple):
    """A worker's in a round. It holds only for the offer with that `MemberStatus.join_number`."""

    position: int
    join_number: int


class Round(Record):
    """One process group, from its forming to its end."""

    number: int
    generation: int
    size: int
    """In workers."""
    writer: int
    """The place among them of the one that writes the run's folder."""
    follows: int | None = None
    """The round before, if the same leader ordered it. Otherwise others may lie in between."""
    host: str
    """Where rank 0 can be reached."""
    state: Snapshot | None = None
    """The state, or the common part of a sharded one, unless every rank holds it already."""
    resumes: bool = False
    """Nobody holds a state, so the round goes on from a checkpoint, or from the start."""
    saved_step: int = 0
    may_auto_resume: bool = True


class SaveOrder(Record):
    """A checkpoint for workers that leave: the snapshots of it that this agent is to upload."""

    snapshots: list[Snapshot]
    round: int
    generation: int


class Outcome(Record):
    """How the job ended."""

    phase: Literal["Succeeded", "Failed"]
    reason: str
    message: Message


class Metrics(Record):
    """The writer's account of training."""

    round: int
    first_step: int
    """The step from which the round went on."""
    progress: Progress
    samples: int = 0
    skipped_steps: int = 0
    gradient_norm: float | None = None
    goodput: float | None = None
    elapsed_seconds: float = 0
    """Since the job's workers started."""
    phase_seconds: dict[str, float] = Field(default={})
    divergence: Message | None = None
    """Set while every step is being skipped."""
    beats: int | None = None
    """Of a script, while it trains: how often it has reported anything, or taken a batch."""


class StorageStatus(Record):
    """An agent's account of its checkpoints."""

    begun_step: int = 0
    begun_version: StateVersion | None = None
    """Of the checkpoint that it is writing, if that needs other workers' parts."""
    saved_step: int = 0
    saved_at: float | None = None
    is_uploading: bool = False
    """Whether its parts of a checkpoint are on their way, with bytes moving."""
    trouble: Message | None = None


# From an agent to the leader.


class Incident(Record):
    """A failure. Ranks that fail in the same round come up with the same key, and count once."""

    key: tuple[int, int]
    step: int
    failure: Failure
    has_trained: bool = False
    """Set for a script whose optimizer has taken a step, even if it reports none."""


class GroupError(Record):
    """What a rank saw of its process group's end, through no known fault of its own."""

    rank: int | None
    message: Message
    hang: str | None = None
    """Why its agent aborted the round, if it did so of its own accord."""


class MemberState(enum.StrEnum):
    """As far as the leader needs to know it."""

    BUILDING = "building"
    READY = "ready"
    IN_ROUND = "inRound"


class MemberStatus(Record):
    """A worker's ranks and snapshots, as its supervisor sees them."""

    state: MemberState = MemberState.BUILDING
    join_number: int = 0
    version: StateVersion | None = None
    """The furthest replicated state in one of its processes."""
    is_uniform: bool = False
    """All of its ranks have that state."""
    endpoint: Endpoint = Endpoint()
    snapshots: list[Snapshot] = Field(default=[])
    """Without the copies of a round that is running, which come and go at every step."""
    copied_shards: list[int | None] = Field(default=[])
    """Of those copies. None stands for what all ranks hold alike."""
    shards: int = 0
    """How many the running round's state has."""
    wanted_shards: list[int] = Field(default=[])
    """Its ranks are waiting to hear where these are."""
    handed_over: bool = False
    """Since its last round began, a process has been replaced that held a state."""
    error: GroupError | None = None
    index: int | None = None
    """Its place in the last round."""
    round: int = 0
    round_generation: int = 0
    round_size: int = 0
    is_restored: bool = False
    """None of its ranks needs the snapshots that the round began with any more."""
    has_left: bool = False
    is_safe: bool = False
    """Nothing that the other workers do can harm its state any more."""
    last_wrote: tuple[int, int] = (0, 0)
    """The last round in which it was the writer, and that round's generation."""
    step: int = 0
    seconds_since_step: float | None = None
    seconds_waiting: float = 0
    """For how long all of its ranks have been waiting for their peers."""
    seconds_stuck: float = 0
    """For how long all of a script's ranks have been at one instruction, with their GPUs busy."""
    seconds_waiting_for_storage: float = 0
    work_seconds: dict[int, float] = Field(default={})
    """By rank: what a step takes it, without the wait for its peers."""
    storage: StorageStatus | None = None
    """None until a rank has asked anything of the run's folder."""
    unprotected: Message | None = None
    """Why a script that is training would lose steps to a crash."""
    finished: Message | None = None
    """Set once a script has exited with code 0, to any reservation about that."""


class WorkerStatus(Record):
    """An agent's heartbeat."""

    kind: Literal["workerStatus"] = "workerStatus"
    routine: bool = False
    """It has no news. The leader looks at those together, at its own next heartbeat."""
    member: MemberStatus
    node: str = ""
    leaving_seconds: float | None = None
    """Set once it has been told to stop."""
    ledger: Ledger
    incidents: list[Incident] = Field(default=[])
    metrics: Metrics | None = None
    notices: list[Message] = Field(default=[])
    unreachable_peers: list[WorkerId] = Field(default=[])
    """Those of `Order.probe` that it could not connect to."""
    outcome: Outcome | None = None
    results_trouble: Message | None = None
    peak_bytes: int = 0
    """The most host memory that training has taken here. 0 before its first step."""
    shortage: Message | None = None
    """How much room is missing for the copies of its state."""
    gpu_trouble: Message | None = None


# From the leader to every agent, its own included.


class Hello(Record):
    """The first message on a connection."""

    kind: Literal["hello"] = "hello"
    job_uid: str
    generation: int
    leader: WorkerId
    to: WorkerId
    host: str = ""
    """At which the others reach that worker."""


class Order(Record):
    """Which round may run, and what this one worker is to do."""

    kind: Literal["order"] = "order"
    running: int = 0
    """The round that may go on. Every other is over."""
    generation: int = 0
    """That round's. Two leaders that never met can arrive at the same number."""
    unblock: bool = True
    """Whether ranks may abort their collectives, or be killed. On NCCL either can harm a
    neighbour's state, so it waits until every rank's is safe."""
    all_present: bool = True
    """A member that the leader cannot reach may still be in a collective. An abort of NCCL could
    make it commit garbage, so the others hand over instead."""
    round: Round | None = None
    place: Place | None = None
    parts: list[Snapshot] = Field(default=[])
    """Of the round's state: those of `MemberStatus.wanted_shards`."""
    is_restored: bool = False
    """The round has its state, so every worker drops what it holds of earlier rounds."""
    write: StateVersion | None = None
    """Between rounds: a state in its ranks, of which other workers need a snapshot."""
    fetch: Snapshot | None = None
    """Between rounds: a state that it lacks, to be fetched even while its ranks are building."""
    save: SaveOrder | None = None
    pause: bool = False
    """End the round between two steps."""
    is_released: bool = False
    """It is leaving, and no longer needed."""
    is_last_copy: bool = False
    """Only released workers hold the state, so they keep trying to save it before they exit."""
    probe: list[Member] = Field(default=[])
    """Set while ranks are stuck: it checks which of these it can reach."""
    final: bool = False
    """The job is over."""

    @property
    def origin(self) -> tuple[int, int]:
        """Of the states that the running round trains."""
        return self.running, self.generation


class Summary(Record):
    """The leader's heartbeat. With it any worker can speak for the job."""

    kind: Literal["summary"] = "summary"
    report: Report
    limits: Limits | None = None
    metrics: Metrics | None = None
    storage: StorageStatus | None = None
    ranks: int = 0
    straggler: int | None = None
    peak_bytes: int = 0
    """Of any worker."""
    is_uploading: bool = False
    """Whether any worker is."""
    outcome: Outcome | None = None


AnyMessage = WorkerStatus | Hello | Order | Summary | Put


@functools.cache
def _adapter() -> TypeAdapter[AnyMessage]:
    return TypeAdapter(Annotated[AnyMessage, Field(discriminator="kind")])


def encode(message: AnyMessage) -> bytes:
    return _adapter().dump_json(message, exclude_none=True) + b"\n"


def decode(line: bytes) -> AnyMessage:
    return _adapter().validate_json(line)
