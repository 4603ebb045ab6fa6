"""The failure budget, kept by the agents and the operator together.

Agents count the processes that fail inside a pod, and the operator counts the pods that fail.
Every counter only grows, so copies merge by taking the larger, in any order and any number of
times, and no incident is counted twice.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import Field

from lockstep_api.base import Record
from lockstep_api.text import Message, Reason, head, plural

Counter = Annotated[int, Field(ge=0, le=2**53)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]

BAD_INPUT = "BadInput"
DIVERGED = "Diverged"
INEXACT_RECOVERY = "InexactRecovery"
SETUP_FAILED = "SetupFailed"
STARTUP_ERROR = "StartupError"
REPLICA_MISMATCH = "ReplicaMismatch"
DEVICE_CHECK = "DeviceCheck"
UNPROTECTED = "Unprotected"
"""No failure: `autoResume` cannot go on, and the script starts again without it."""

NO_STORAGE = "without spec.storage there is no checkpoint"
HEARTBEAT_TIMEOUT_SECONDS = 5
MAX_NODE_NAME = 253

# What follows a traceback's last frame, up to the end.
_EXCEPTION = re.compile(r"(?ms)\A(?:.*^  File .*?^)?(\S.*)")
_EXCEPTION_LINE = re.compile(r"(?m)^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception): .*)")
_CANNOT_LOAD = re.compile(r"(ModuleNotFound|Import|Syntax|Indentation|Tab)Error")
_IS_THE_CODES = re.compile(rf"{_CANNOT_LOAD.pattern}|(Name|Attribute|Type|UnboundLocal)Error")

Way = Literal["inPlace", "handover", "checkpoint"]


class Failure(Record):
    worker: Counter
    """The index of its pod."""
    rank: Counter | None = None
    """Its rank."""
    reason: Reason
    """In a word: such as Exception, Killed, OOMKilled, Hang, BadInput or InexactRecovery."""
    exit_code: Counter | None = None
    """The exit code; 128 plus the number for a signal."""
    message: Message = ""
    """The end of its traceback, stack or log."""
    node: str | None = Field(default=None, max_length=MAX_NODE_NAME)
    """The node of its pod."""
    is_repeat: bool | None = None
    """The same worker had failed on that node before."""
    is_shared: bool | None = None
    """It cannot be put down to this worker, since others have failed alike."""

    @property
    def may_be_the_nodes(self) -> bool:
        """Whether a faulty machine could have caused it."""
        is_ruled_out = self.is_shared or self.is_final or self.reason in ("OOMKilled", SETUP_FAILED)
        return not (is_ruled_out or _IS_THE_CODES.match(self.error or ""))

    @property
    def accuses_node(self) -> bool:
        """Whether it is reason enough to try another machine."""
        is_telling = self.is_repeat or self.reason in (DEVICE_CHECK, REPLICA_MISMATCH)
        return bool(self.node and is_telling and self.may_be_the_nodes)

    @property
    def is_final(self) -> bool:
        """Whether no retry can help. Its reason and its message are then the job's."""
        return self.reason in (BAD_INPUT, INEXACT_RECOVERY)

    @property
    def headline(self) -> str:
        rank = "" if self.rank is None else f" (rank {self.rank})"
        code = "" if self.exit_code is None else f", exit code {self.exit_code}"
        return f"worker {self.worker}{rank} failed: {self.reason}{code}"

    @property
    def error(self) -> str | None:
        """The exception without its frames. Of a log, only one about code that cannot be loaded."""
        if self.reason == DEVICE_CHECK:
            return self.message
        if self.reason == "Exception":
            found = _EXCEPTION.match(self.message)
            return found[1] if found else None
        last = _EXCEPTION_LINE.findall(self.message)[-1:] if self.reason == "Error" else []
        return str(last[0]) if last and _CANNOT_LOAD.match(last[0]) else None

    def startup_verdict(self, before: "Failure | None") -> tuple[str, str] | None:
        """For a failure before the first step: a retry that ends the same way is the last."""
        if not (self.error and before and before.error == self.error):
            return None
        return STARTUP_ERROR, f"the same error twice before the first step: {head(self.error, 500)}"


class Limits(Record):
    """What agents enforce, and what can change while they run. Most of it is from the spec."""

    backoff_limit: int
    fatal_exit_codes: list[int]
    hang_timeout_seconds: int
    heartbeat_timeout_seconds: int = HEARTBEAT_TIMEOUT_SECONDS
    may_move: bool | None = None
    """Whether the operator would try another node for a worker that accuses its own."""


class Ledger(Record):
    process_failures: Counter = 0
    pod_failures: Counter = 0
    forgiven: Counter = 0
    """The failures from before the job last passed its furthest step."""
    furthest_step: Counter = 0
    """The highest step at which anything failed."""
    round: Counter = 0
    incident: tuple[Counter, Counter] = (0, 0)
    """The last one counted: its round, and how often one rank had failed in that round."""
    recoveries: Counter = 0
    recoveries_by_handover: Counter = 0
    recoveries_by_checkpoint: Counter = 0
    recovery_seconds: Seconds = 0
    steps_lost: Counter = 0
    replica_mismatches: Counter = 0
    mismatch_step: Counter = 0
    """The highest step after which the replicas have differed."""
    has_files: bool = False
    """Whether a script has written to its working directory, so that a new pod must fetch that."""
    auto_resume_ended: Counter = 0
    """The round in which `autoResume` was given up, if it was."""

    @property
    def failures(self) -> int:
        return self.process_failures + self.pod_failures

    @property
    def streak(self) -> int:
        return self.failures - self.forgiven

    @property
    def recoveries_by_way(self) -> dict[Way, int]:
        handover, checkpoint = self.recoveries_by_handover, self.recoveries_by_checkpoint
        in_place = max(self.recoveries - handover - checkpoint, 0)
        return {"inPlace": in_place, "handover": handover, "checkpoint": checkpoint}

    def count_recovery(self, way: Way, seconds: float) -> None:
        self.recoveries += 1
        self.recovery_seconds += seconds
        self.recoveries_by_handover += way == "handover"
        self.recoveries_by_checkpoint += way == "checkpoint"

    def merged(self, other: Self) -> Self:
        return self.model_copy(update={name: max(v, getattr(other, name)) for name, v in self})

    def forgive_if_past(self, step: int) -> None:
        """Call before counting a failure at `step`."""
        if step > self.furthest_step:
            self.forgiven, self.furthest_step = self.failures, step

    def verdict(self, failure: Failure, limits: Limits) -> tuple[str, str] | None:
        """The reason and message with which a counted `failure` ends the job, if it does."""
        if failure.is_final:
            return failure.reason, failure.message
        if failure.exit_code in limits.fatal_exit_codes:
            return "FatalExitCode", f"{failure.headline}, which is in fatalExitCodes"
        if self.streak > limits.backoff_limit:
            return "BackoffLimitExceeded", (
                f"{failure.headline}; {plural(self.streak, 'failure')} with no progress,"
                f" and backoffLimit is {limits.backoff_limit}"
            )
        return None
