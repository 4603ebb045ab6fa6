"""What ranks, agents and the leader say to each other: one JSON object a line.

Between agents the messages state how things are, not what changed. So a new leader needs no
history, and a lost connection loses nothing.
"""

import functools
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from lockstep_api.base import Record
from lockstep_api.ledger import Failure, Ledger, Limits
from lockstep_api.report import Report
from lockstep_api.roster import WorkerId
from lockstep_api.status import Progress
from lockstep_api.text import Message

MAX_LINE_BYTES = 4 * 1024 * 1024


class Mark(NamedTuple):
    """Names a whole training state: equal marks mean equal bits, and the larger is further."""

    step: int
    evaluated: bool
    round: int


class Seat(NamedTuple):
    worker: WorkerId
    process: int
    ticket: int


class Round(Record):
    """One process group, from its forming to its end. The numbers below are ranks."""

    number: int
    generation: int
    size: int
    source: int
    receivers: list[int]
    writer: int
    """Writes the run's folder and reports the figures."""
    resume: bool = False
    """Nobody holds a state, so the source first reads the run's folder."""
    farewell: bool = False
    """Hand the state over and save it, but do not train."""
    host: str
    """Where rank 0 can be reached."""


class Outcome(Record):
    phase: Literal["Succeeded", "Failed"]
    reason: str
    message: Message


# From a rank to its agent.


class Join(Record):
    kind: Literal["join"] = "join"
    mark: Mark | None = None
    orderly: bool = True
    """Whether its last round ended at a step boundary."""
    error: Message | None = None
    """What the process group said, if it broke."""
    parted: bool = False
    """Its state outlives a round only in a checkpoint."""


class Raised(Record):
    kind: Literal["raised"] = "raised"
    reason: str
    message: Message
    exiting: bool = False
    blameless: bool = False
    """A peer was lost while this rank was changing its state."""


class Aborted(Record):
    """The rank accepts nothing more from its peers in this round, which ends the round."""

    kind: Literal["aborted"] = "aborted"
    round: int


class Figures(Record):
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


class Saves(Record):
    kind: Literal["saves"] = "saves"
    begun_step: int = 0
    saved_step: int = 0
    saved_at: float | None = None
    busy: bool = False
    trouble: Message | None = None


class Notice(Record):
    kind: Literal["notice"] = "notice"
    text: Message


class Finished(Record):
    kind: Literal["finished"] = "finished"
    message: Message


# From an agent to one of its ranks.


class Start(Record):
    kind: Literal["start"] = "start"
    round: Round
    rank: int


class Command(Record):
    kind: Literal["command"] = "command"
    verb: Literal["pause", "abort", "unblock", "stop", "saveAndStop"]


class Put(Record):
    """An entry of the rendezvous store. The leader passes it on to every rank."""

    kind: Literal["put"] = "put"
    round: int
    key: str
    value: str


# From an agent to the leader.


class Incident(Record):
    key: tuple[int, int]
    step: int
    failure: Failure


class RankStanding(Record):
    state: Literal["building", "ready", "seated"] = "building"
    ticket: int = 0
    """Changes whenever the rank leaves a round, which tells the leader that the round is over."""
    mark: Mark | None = None
    error: str | None = None
    parted: bool = False
    round: int = 0
    round_size: int = 0
    aborted: bool = False
    last_wrote: int = 0
    """The last round in which it was the writer."""
    step: int = 0
    seconds_since_step: float | None = None
    seconds_waiting: float = 0
    """How long it has been waiting for its peers."""
    work_seconds: float = 0
    """What a step takes it, without the wait for its peers."""
    saves: Saves | None = None


class Standing(Record):
    kind: Literal["standing"] = "standing"
    routine: bool = False
    """A heartbeat with no news. The leader looks at those together, on its own beat."""
    ranks: list[RankStanding]
    leaving_seconds: float | None = None
    """Set once it has been told to stop."""
    ledger: Ledger
    incidents: list[Incident] = Field(default=[])
    figures: Figures | None = None
    notices: list[str] = Field(default=[])
    outcome: Outcome | None = None


# From the leader to every agent, its own included.


class Hello(Record):
    kind: Literal["hello"] = "hello"
    job_uid: str
    generation: int
    leader: WorkerId
    to: WorkerId


class Order(Record):
    kind: Literal["order"] = "order"
    running: int = 0
    """The round that may go on. Every other is to be aborted."""
    unblock: bool = True
    """Whether ranks may break off their collectives. On NCCL that can end a neighbour's with stale
    data, so it waits until every rank knows of the abort."""
    round: Round | None = None
    seats: list[Seat] = Field(default=[])
    pause: bool = False
    """End the round at the next step boundary."""
    released: list[WorkerId] = Field(default=[])
    """Leavers that are no longer needed."""


class Summary(Record):
    """The leader's heartbeat. With it any worker can speak for the job."""

    kind: Literal["summary"] = "summary"
    report: Report
    limits: Limits | None = None
    figures: Figures | None = None
    saves: Saves | None = None
    ranks: int = 0
    straggler: int | None = None
    outcome: Outcome | None = None


AnyMessage = (
    (Join | Raised | Aborted | Figures | Saves | Notice | Finished)
    | (Start | Command | Put)
    | (Standing | Hello | Order | Summary)
)


@functools.cache
def _adapter() -> TypeAdapter[AnyMessage]:
    return TypeAdapter(Annotated[AnyMessage, Field(discriminator="kind")])


def encode(message: AnyMessage) -> bytes:
    return message.to_json().encode() + b"\n"


def decode(line: bytes) -> AnyMessage:
    return _adapter().validate_json(line)
