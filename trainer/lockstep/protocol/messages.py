"""What ranks, agents and the leader say to each other: one JSON object a line.

Between agents the messages state how things are, not what changed. So a new leader needs no
history, and a lost connection loses nothing. Where a field has an alias, that is its key in JSON.
"""

import enum
import functools
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from lockstep_api.base import Record
from lockstep_api.ledger import Failure, Ledger, Limits
from lockstep_api.report import Report
from lockstep_api.roster import Member, WorkerId
from lockstep_api.status import Progress
from lockstep_api.text import Message

MAX_LINE_BYTES = 4 * 1024 * 1024


class StateVersion(NamedTuple):
    """Names a training state: equal versions have equal bits, and the larger one is further."""

    step: int
    evaluated: bool
    round: int
    generation: int = 0


class RankId(NamedTuple):
    """One process of one worker. The join number changes each time that it leaves a round."""

    worker: WorkerId
    process: int
    join_number: int


class Section(Record):
    """A piece of a sharded state, in a file that an agent serves."""

    step: int
    evaluated: bool | None = None
    round: int = 0
    generation: int = 0
    shard: int | None = None
    """None for what all ranks hold alike."""
    shards: int
    is_replayed: bool = False
    """It is a second copy that was kept up to date from gradients."""
    is_primary: bool = False
    """Of all that hold this shard, its rank is the one that saves it."""
    has_next_step: bool = False
    """It has the gradients with which a reader can take it one step further."""
    trusts_replay: bool = False
    """Its rank has seen only the optimizer change the shards."""
    offset: int = 0
    nbytes: int
    host: str = ""
    port: int = 0
    token: str = ""


class Supply(Record):
    """Where the ranks of a round find a whole sharded state."""

    version: StateVersion
    common: list[Section]
    """One for each member of the round."""
    parts: list[Section]
    """One for each shard."""
    is_saved: bool = False
    """Whether it has a checkpoint."""


class StateOffer(Record):
    """Where a process that is still building can prefetch the state of a rank that waits for it."""

    kind: Literal["stateOffer"] = "stateOffer"
    address: tuple[str, int]
    token: str


class Round(Record):
    """One process group, from its forming to its end. `source`, `receivers`, `writer` are ranks."""

    number: int
    generation: int
    size: int
    source: int
    receivers: list[int]
    writer: int
    """Writes the run's folder and reports the metrics."""
    follows: int | None = None
    """The round before, if the same leader ordered it. Otherwise others may lie in between."""
    resume: bool = False
    """Nobody holds a state, so the source first reads the run's folder."""
    transfer_only: Annotated[bool, Field(alias="farewell")] = False
    """Send the state on and save it, but do not train. This lets a worker leave."""
    host: str
    """Where rank 0 can be reached."""
    source_host: str = ""
    hosts: list[str] = Field(default=[])
    """Where each rank can be reached, if they read a checkpoint together."""
    supply: Supply | None = None
    """For a sharded state, in place of `source`."""
    saves: bool = False
    """Begin with a checkpoint, since a worker has left without one."""


class Outcome(Record):
    """How the job ended."""

    phase: Literal["Succeeded", "Failed"]
    reason: str
    message: Message


# From a rank to its agent.


class Join(Record):
    """The rank is ready for a round, and offers this state to it."""

    kind: Literal["join"] = "join"
    version: Annotated[StateVersion | None, Field(alias="mark")] = None
    orderly: bool = True
    """Whether its last round ended at a step boundary."""
    error: Message | None = None
    """What the process group said, if it broke."""
    is_sharded: bool = False
    """No rank holds the whole state, so this process takes part in one round only."""
    offer: StateOffer | None = None


class Restored(Record):
    """The rank has the round's state. If that is sharded, all ranks have."""

    kind: Literal["restored"] = "restored"
    version: StateVersion | None = None
    holds: list[int] = Field(default=[])
    """Its own shard, and those of which it keeps a second copy."""
    shards: int = 0


class Left(Record):
    """The rank has stopped working in its round, which ends the round."""

    kind: Literal["left"] = "left"
    error: Message | None = None


class Raised(Record):
    """The rank's own code failed."""

    kind: Literal["raised"] = "raised"
    reason: str
    message: Message
    exiting: bool = False
    blameless: bool = False
    """A peer was lost while this rank was changing its state. The message is what it saw."""


class Aborted(Record):
    """The rank accepts nothing more from its peers in this round."""

    kind: Literal["aborted"] = "aborted"
    round: int


class HandedOver(Record):
    """This state is in shared memory, and the process may be killed. None: it had none."""

    kind: Literal["handedOver"] = "handedOver"
    version: StateVersion | None = None
    sections: list[Section] = Field(default=[])
    """In place of a version, if the state is sharded."""
    writer: tuple[float, int, int] | None = None
    """With those, what its next process needs to go on as the writer."""


class Metrics(Record):
    """The writer's account of training."""

    kind: Literal["figures"] = "figures"
    round: int
    first_step: int
    """The step from which the round went on."""
    progress: Progress
    samples: int = 0
    skipped_steps: int = 0
    gradient_norm: float | None = None
    goodput: float | None = None
    phase_seconds: dict[str, float] = Field(default={})
    divergence: Message | None = None
    """Set while every step is being skipped."""
    beats: int | None = None
    """Of a script, while it trains: how often it has reported anything, or taken a batch."""


class StorageStatus(Record):
    """The writer's account of its checkpoints."""

    kind: Literal["saves"] = "saves"
    begun_step: int = 0
    saved_step: int = 0
    saved_at: float | None = None
    busy: bool = False
    trouble: Message | None = None


class Notice(Record):
    """Something to tell the user once."""

    kind: Literal["notice"] = "notice"
    text: Message


class Finished(Record):
    """Training is over, and its results are durable."""

    kind: Literal["finished"] = "finished"
    phase: Literal["Succeeded", "Failed"] = "Succeeded"
    reason: str = "Completed"
    message: Message


# From an agent to one of its ranks.


class Start(Record):
    """Take part in this round."""

    kind: Literal["start"] = "start"
    round: Round
    rank: int
    writer: tuple[float, int, int] | None = None
    """As its last process handed it over."""


Verb = Literal[
    "pause", "abort", "unblock", "handOver", "saveAndHandOver", "discard", "stop", "saveAndStop"
]


class Command(Record):
    """Ends the rank's round, or its process, in one way or another."""

    kind: Literal["command"] = "command"
    verb: Verb


class Put(Record):
    """An entry of the rendezvous store. The leader passes it on to every rank."""

    kind: Literal["put"] = "put"
    round: int
    key: str
    value: str


# From an agent to the leader.


class Incident(Record):
    """A failure. Ranks that fail in the same round come up with the same key, and count once."""

    key: tuple[int, int]
    step: int
    failure: Failure
    has_trained: bool = False
    """Set for a script whose optimizer has taken a step, even if it reports none."""


class RankState(enum.StrEnum):
    """As far as the leader needs to know it."""

    BUILDING = "building"
    READY = "ready"
    IN_ROUND = "seated"


class RankStatus(Record):
    """One rank, as its agent sees it."""

    state: RankState = RankState.BUILDING
    join_number: Annotated[int, Field(alias="ticket")] = 0
    version: Annotated[StateVersion | None, Field(alias="mark")] = None
    """The state in its process, or in the shared memory that its next process will load."""
    offer: StateOffer | None = None
    handed_over: bool = False
    """That state came through shared memory."""
    sections: list[Section] = Field(default=[])
    """What its agent holds of a sharded state."""
    holds: list[int] = Field(default=[])
    """While it trains a sharded state: the shards that it has, out of `shards`."""
    shards: int = 0
    error: str | None = None
    hang: str | None = None
    """Why its agent aborted its last round, if it did so of its own accord."""
    rank: int | None = None
    """In the last round in which it trained."""
    round: int = 0
    round_generation: int = 0
    round_size: int = 0
    has_left: bool = False
    aborted: bool = False
    """Nothing that the other ranks do can harm its state any more."""
    last_wrote: int = 0
    """The last round in which it was the writer."""
    step: int = 0
    seconds_since_step: float | None = None
    seconds_waiting: float = 0
    """How long it has been waiting for its peers."""
    seconds_waiting_for_storage: float = 0
    work_seconds: float = 0
    """What a step takes it, without the wait for its peers."""
    storage: Annotated[StorageStatus | None, Field(alias="saves")] = None
    finished: Message | None = None
    """Set once a worker's script has exited with code 0, to any reservation about that."""


class WorkerStatus(Record):
    """An agent's heartbeat."""

    kind: Literal["standing"] = "standing"
    routine: bool = False
    """It has no news. The leader looks at those together, at its own next heartbeat."""
    ranks: list[RankStatus]
    node: str = ""
    leaving_seconds: float | None = None
    """Set once it has been told to stop."""
    ledger: Ledger
    incidents: list[Incident] = Field(default=[])
    metrics: Annotated[Metrics | None, Field(alias="figures")] = None
    notices: list[str] = Field(default=[])
    unreachable_peers: list[WorkerId] = Field(default=[])
    """Those of `Order.probe` that it could not connect to."""
    outcome: Outcome | None = None
    results_trouble: Message | None = None


# From the leader to every agent, its own included.


class Hello(Record):
    """The first message on a connection."""

    kind: Literal["hello"] = "hello"
    job_uid: str
    generation: int
    leader: WorkerId
    to: WorkerId


class Order(Record):
    """Which round may run, and who is in it."""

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
    members: Annotated[list[RankId], Field(alias="seats")] = Field(default=[])
    """Those that hold the state once the round has started, in the order of their ranks."""
    sources: list[RankId] = Field(default=[])
    """Those that supply it. None, if it comes from storage."""
    offer: StateOffer | None = None
    """While no round can start: from the rank that will probably be the next one's source."""
    pause: bool = False
    """End the round at the next step boundary."""
    released: list[WorkerId] = Field(default=[])
    """Leaving workers that are no longer needed."""
    idle: list[WorkerId] = Field(default=[])
    """Spares. Training has left any state of theirs behind, so they drop it."""
    is_last_copy: bool = False
    """Only those hold the state, so the writer keeps trying to save it before it exits."""
    probe: list[Member] = Field(default=[])
    """Set while ranks are stuck: each agent checks which of these it can reach."""
    final: bool = False
    """The job is over."""

    @property
    def ranks(self) -> list[RankId]:
        """The process group: the members, and then the sources that are not members."""
        return self.members + [source for source in self.sources if source not in self.members]


class Summary(Record):
    """The leader's heartbeat. With it any worker can speak for the job."""

    kind: Literal["summary"] = "summary"
    report: Report
    limits: Limits | None = None
    metrics: Annotated[Metrics | None, Field(alias="figures")] = None
    storage: Annotated[StorageStatus | None, Field(alias="saves")] = None
    ranks: int = 0
    straggler: int | None = None
    outcome: Outcome | None = None


AnyMessage = (
    (Join | Restored | Left | Raised | Aborted | HandedOver)
    | (Metrics | StorageStatus | Notice | Finished)
    | (Start | Command | Put | StateOffer)
    | (WorkerStatus | Hello | Order | Summary)
)


@functools.cache
def _adapter() -> TypeAdapter[AnyMessage]:
    return TypeAdapter(Annotated[AnyMessage, Field(discriminator="kind")])


def encode(message: AnyMessage) -> bytes:
    return message.to_json().encode() + b"\n"


def decode(line: bytes) -> AnyMessage:
    return _adapter().validate_json(line)
