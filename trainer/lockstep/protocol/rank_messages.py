"""What a training process and its agent say to each other. Times are `time.monotonic`'s."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lockstep.protocol.snapshots import Endpoint, Snapshot, StateVersion

AGENT_VARIABLE = "LOCKSTEP_AGENT"
"""JSON that tells a process its agent's socket, the job's number of workers, and its round.

For a script it also has the ranks in each worker, whether trainers resume by themselves, and the
run's origin: the UID of the job that began it.
"""
LATER_ROUND_SUFFIX = ".json"
"""After the socket's path, it names a file for a command that has outlasted its round: the number
of that `round`, and the `variables` of the present one."""
LOCAL_RANK_MACRO = "${local_rank}"
"""In a launch's command, it stands for each rank's own number, as in torchrun."""
JOB_VARIABLE = "LOCKSTEP_JOB"
"""For a recipe's rank: its job's `Assignment`."""


@dataclass(frozen=True)
class RankMessage:
    """The base of them all."""


# From a process: its life.


@dataclass(frozen=True)
class Hello(RankMessage):
    """The first message. Its file has the heartbeat, and after that any dumps of the stacks."""

    pid: int
    rank: int | None
    round: int
    """That for which a script was started. The agent hangs up on one of an earlier round."""


@dataclass(frozen=True)
class Join(RankMessage):
    """The rank is ready to train, and waits for a `Start`."""

    version: StateVersion | None = None
    """The replicated state that it has kept from its last round."""
    is_orderly: bool = True
    """Whether that round ended between two steps."""
    is_sharded: bool = False
    """No rank holds the whole state, so this process takes part in one round only."""
    is_automatic: bool = False
    """The script has not asked for it, so the agent may answer with the command "stop"."""
    rank: int | None = None
    """A script's, in its process group. Lightning starts processes with no RANK."""


@dataclass(frozen=True)
class Resharded(RankMessage):
    """The state has turned out to be sharded, or a script's next training is not."""

    is_sharded: bool


@dataclass(frozen=True)
class LoadFailed(RankMessage):
    """Loading a snapshot has raised an error that may be the snapshot's doing."""


@dataclass(frozen=True)
class Restored(RankMessage):
    """The rank no longer needs the snapshots that its round began with."""

    version: StateVersion


@dataclass(frozen=True)
class Left(RankMessage):
    """The rank has stopped working in its round, which ends the round."""

    error: str | None = None


@dataclass(frozen=True)
class Aborted(RankMessage):
    """The rank accepts nothing more from its peers in this round."""

    round: int


@dataclass(frozen=True)
class Raised(RankMessage):
    """The rank's own code has failed."""

    reason: str
    message: str
    is_blameless: bool = False
    """It has failed because a peer has. The message is what it saw."""
    unprinted: str = ""
    """The whole traceback, if it has left printing that to the agent."""
    is_shared: bool = False
    """It speaks for all ranks, and the fault may be any one's."""


@dataclass(frozen=True)
class Exiting(RankMessage):
    """The process is ending. It waits for the command "stop", so that its state can be taken."""

    error: Raised | None = None


# From a launcher, on a connection of its own.


@dataclass(frozen=True)
class Stream(RankMessage):
    """Its file is the next of the launcher's standard streams. All three precede `Launch`."""


@dataclass(frozen=True)
class Launch(RankMessage):
    """The launcher asks the agent to start its ranks, and waits for `LaunchOver`."""

    pid: int
    round: int
    command: list[str]
    variables: dict[str, str]
    folder: str
    umask: int
    ranks: int | None = None
    """In this worker. None for as many as the job has."""
    obstacle: str | None = None
    """Why it has to start them itself after all, for the agent to say."""


@dataclass(frozen=True)
class LaunchOver(RankMessage):
    """From the agent: the ranks have succeeded, or else the launcher is to start them itself."""

    has_run: bool


# From a process: snapshots.


@dataclass(frozen=True)
class Frozen(RankMessage):
    """The answer to "freeze": it commits no further step, and could write this state."""

    version: StateVersion | None = None


@dataclass(frozen=True)
class Written(RankMessage):
    """Its file is this snapshot, which the agent is to hold or to save as a checkpoint."""

    snapshot: Snapshot
    is_checkpoint: bool = False


@dataclass(frozen=True)
class Withdrawn(RankMessage):
    """The agent is to forget this snapshot: it is about to be overwritten, or is of no use."""

    id: str


@dataclass(frozen=True)
class CheckPassed(RankMessage):
    """The agent is to forget any other checked state, whose memory is about to take this one."""

    version: StateVersion


@dataclass(frozen=True)
class RollBack(RankMessage):
    """The replicas differ after this step, so only the last checked state is of any use."""

    step: int


@dataclass(frozen=True)
class HandedOver(RankMessage):
    """It has done what it could about a `WriteSnapshot`."""


@dataclass(frozen=True)
class Filled(RankMessage):
    """It has written all that it will to the file which the request of that number gave it."""

    number: int


@dataclass(frozen=True)
class NeedsRoom(RankMessage):
    """After a round's first step: how large one copy of this worker's state is, and how many of
    those can exist at once."""

    nbytes: int
    copies: int
    restoring_bytes: int = 0
    """What the ranks themselves take in host memory while they load their shards."""


# From a process: how training goes.


@dataclass(frozen=True)
class Measured(RankMessage):
    """The built-in loop's account of training: the fields of `messages.Metrics`."""

    metrics: dict[str, Any]


@dataclass(frozen=True)
class Reported(RankMessage):
    """What a script has reported so far. It is sent a few times a second."""

    numbers: dict[str, float] = field(default_factory=dict)
    first_step: int | None = None
    group_size: int | None = None
    """Of its default process group. None if it does not use torch."""
    unprotected: str | None = None
    """Why its training would not recover, if it knows a reason."""


@dataclass(frozen=True)
class Notice(RankMessage):
    """Something to tell the user once."""

    text: str


@dataclass(frozen=True)
class Imports(RankMessage):
    """What the fork server should preload, and the variables that were set before each package."""

    modules: list[str]
    variables: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Finished(RankMessage):
    """The built-in loop is over, and its results are durable."""

    message: str
    has_diverged: bool = False


# From the round's writer: the run's folder.


@dataclass(frozen=True)
class BeginRun(RankMessage):
    """The round goes on from this step. No earlier writer's checkpoint beyond it counts."""

    round: int
    generation: int
    step: int
    ranks: int
    is_from_checkpoint: bool = False
    is_finished: bool = False
    """That checkpoint leaves nothing to train, so `run.json` keeps the settings that trained it."""
    best_step: int | None = None
    """That of `best.pt`, according to the checkpoint."""


@dataclass(frozen=True)
class Log(RankMessage):
    """A line for the history. With a file, that is a TensorBoard summary for the line's step."""

    entry: dict[str, Any]


@dataclass(frozen=True)
class WriteFile(RankMessage):
    """Its file is to replace this one of the run's folder."""

    name: str


@dataclass(frozen=True)
class Diverged(RankMessage):
    """No later job may resume from this step or beyond."""

    step: int


# From a process: requests, each of which gets a `Reply`.


@dataclass(frozen=True)
class Request(RankMessage):
    """The base of those."""

    number: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Allocate(Request):
    """For an empty file of that size, which comes with the reply. `Filled` must follow."""

    nbytes: int
    is_vital: bool = False
    """It is for the job's result, and so worth the risk of running out of memory."""


@dataclass(frozen=True)
class Locate(Request):
    """For the snapshot that has this shard of the round's state."""

    shard: int


@dataclass(frozen=True)
class Fetch(Request):
    """For this worker's own copy of a snapshot."""

    snapshot: Snapshot
    waits: bool = True
    """Until all of it is here. If not, the reply has its file, or says where it can be read."""


@dataclass(frozen=True)
class Replicate(Request):
    """Sends a snapshot that it has written to the agent that holds its second copy."""

    id: str
    holder: Endpoint


@dataclass(frozen=True)
class OpenRun(Request):
    """For the newest checkpoint, but for its parts. `damaged` says what is wrong with some."""

    ranks: int
    damaged: dict[str, str]


@dataclass(frozen=True)
class Download(Request):
    """For a checkpoint's part, or a file of `frozen/`, as a snapshot."""

    path: str


@dataclass(frozen=True)
class AwaitCheckpoints(Request):
    """Waits until those before that step are written, unless storage is in trouble."""

    step: int


@dataclass(frozen=True)
class Flush(Request):
    """Waits for the history and the files, and at the end of training for the checkpoint."""

    is_final: bool = False


# From the agent.


@dataclass(frozen=True)
class Reply(RankMessage):
    """The answer to the request of that number."""

    number: int = 0
    snapshot: Snapshot | None = None
    paths: list[str] = field(default_factory=list)
    """To `OpenRun`, the checkpoint's. To `AwaitCheckpoints`, the files in `frozen/`."""
    error: str | None = None
    error_kind: Literal["transient", "damaged", "badInput"] = "transient"


@dataclass(frozen=True)
class Start(RankMessage):
    """Take part in this round. `rank`, `size` and `writer` are for a group that Lockstep forms."""

    number: int
    generation: int
    rank: int
    size: int
    writer: int = 0
    host: str = ""
    """Where rank 0 can be reached."""
    endpoint: Endpoint = Endpoint()  # noqa: RUF009
    """That of the rank's own agent."""
    node: str = ""
    is_writers_worker: bool = True
    state: Snapshot | None = None
    """For a rank that does not have it: the state, or the common part of a sharded one."""
    resumes: bool = False
    """Nobody holds a state, so the round goes on from a checkpoint, or from the start."""
    saved_step: int = 0
    can_save: bool = True
    is_folder_shared: bool = True
    """Whether all workers see the same run's folder, as a checkpoint in parts needs."""
    mismatch_step: int = 0
    """The highest after which the job's replicas have differed."""
    job_uid: str = ""
    allows_inexact_recovery: bool = False


@dataclass(frozen=True)
class Command(RankMessage):
    """Ends the rank's round, or its process, in one way or another."""

    verb: Literal["pause", "abort", "unblock", "freeze", "discard", "stop"]


@dataclass(frozen=True)
class WriteSnapshot(RankMessage):
    """Write the committed state. It is answered with each `Written`, and then `HandedOver`."""

    with_common: bool = True
    """Of a sharded state, one rank in each worker writes what all hold alike."""
    stored_frozen: list[str] | None = None
    """If it may become a checkpoint: the files that `frozen/` has."""


@dataclass(frozen=True)
class Saves(RankMessage):
    """To the writer: when the last checkpoint was begun, and whether it is still being written."""

    last_at: float
    is_busy: bool


@dataclass(frozen=True)
class Put(RankMessage):
    """An entry of the round's rendezvous store. The leader passes it on to every worker."""

    round: int
    key: str
    value: str
    kind: Literal["put"] = "put"
