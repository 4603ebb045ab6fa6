"""What a script's process says to its agent. `script.link` is the other end."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from lockstep.protocol.messages import Section
from lockstep_api.base import Record
from lockstep_api.text import Message


class Hello(Record):
    """The first message. The agent hangs up on a process of an earlier round, which then exits."""

    kind: Literal["hello"]
    pid: int
    rank: str
    round: int


class Status(Record):
    """Sent a few times a second. Times are those of `time.monotonic`."""

    kind: Literal["status"] = "status"
    metrics: dict[str, float] = Field(default={})
    step: int = 0
    first_step: int | None = None
    committed_step: int | None = None
    """Set once this process has a state to hand over."""
    step_at: float = 0
    beat_at: float | None = None
    """Its last sign of progress. None before the first, and once training is over."""
    beats: int = 0
    has_updated: bool = False
    """Whether one of torch's optimizers has taken a step in it."""
    is_waiting: bool = False
    """Whether it is in a collective."""
    group_size: int | None = None
    """Of its default process group. None if it does not use torch."""
    holds: list[int] = Field(default=[])
    """Once all ranks have restored a sharded state: the shards that it has, out of `shards`."""
    shards: int = 0


class Notice(Record):
    """Something to tell the user once."""

    kind: Literal["notice"]
    text: Message


class Imports(Record):
    """What the fork server should preload, and the variables that were set before each package."""

    kind: Literal["imports"]
    modules: list[str]
    variables: dict[str, dict[str, str]]


class Resume(Record):
    """It waits for a reply that says where the state to restore is."""

    kind: Literal["resume"]
    checkpoint_every_seconds: float
    is_sharded: bool = False


class Written(Record):
    """A piece of a sharded state, in a file of its own."""

    path: str
    section: Section


class Parts(Record):
    """Its share of a checkpoint. The files are now the agent's."""

    kind: Literal["parts"]
    written: list[Written]


class Answer(Record):
    """To `freeze` and `write`: the committed step, and whether the script then left its epoch."""

    kind: Literal["answer"] = "answer"
    version: tuple[int, bool] | None = None
    written: list[Written] = Field(default=[])
    """To `handOver`."""


class Exiting(Record):
    """It waits for a reply, so that its state can be taken first."""

    kind: Literal["exiting"]
    cause: Literal["exception", "badInput", "peer"] | None = None
    message: Message = ""
    unprinted: str = ""
    """The whole traceback, if it has left printing that to the agent."""


AnyMessage = Hello | Status | Notice | Imports | Resume | Parts | Answer | Exiting
ADAPTER: TypeAdapter[AnyMessage] = TypeAdapter(Annotated[AnyMessage, Field(discriminator="kind")])
