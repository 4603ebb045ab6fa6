"""`status`: how a TrainingJob is going, or why it is not."""

import math
from datetime import datetime, timedelta
from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator

from lockstep_api.base import Record
from lockstep_api.ledger import Counter, Failure, Ledger, Limits, Seconds, Way
from lockstep_api.roster import Member
from lockstep_api.spec import Storage
from lockstep_api.text import Message, Reason, plural, printable

State = Literal["Pending", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]
STEP_PHASES = ("data", "forward", "backward", "reduction", "update")
MAX_METRICS = 64
MAX_METRIC_NAME = 64
_LARGEST = 2**53  # the API server compares bounds as floats

# The Prometheus name, field and help of the metrics that workers and the operator both export.
PROGRESS_METRICS = (
    ("step", "step", "Steps finished."),
    ("planned_steps", "total_steps", "Steps in all."),
    ("epoch", "epoch", "Epochs finished."),
    ("train_loss", "loss", "The last step's mean loss over all ranks."),
    ("train_accuracy_ratio", "accuracy", "The last step's top-1 accuracy over all ranks."),
    ("learning_rate", "learning_rate", "The last step's learning rate."),
    ("validation_loss", "validation_loss", "The last evaluation's mean loss."),
    ("validation_accuracy_ratio", "validation_accuracy", "The last evaluation's top-1 accuracy."),
    ("samples_per_second", "samples_per_second", "Recent throughput over all ranks."),
)


class Progress(Record):
    step: int = Field(default=0, ge=0, le=_LARGEST)
    """Updates finished."""
    total_steps: int | None = Field(default=None, ge=0, le=_LARGEST)
    """Updates in all."""
    epoch: int | None = Field(default=None, ge=0, le=_LARGEST)
    """Epochs finished."""
    loss: float | None = None
    """The step's mean loss over all workers. Absent if it is not finite."""
    accuracy: float | None = None
    """The step's top-1 accuracy, from 0 to 1."""
    learning_rate: float | None = None
    """The step's learning rate."""
    validation_loss: float | None = None
    """The last evaluation's mean loss."""
    validation_accuracy: float | None = None
    """The last evaluation's top-1 accuracy."""
    samples_per_second: float | None = None
    """Recent throughput over all workers."""
    eta_seconds: int | None = Field(default=None, ge=0, le=_LARGEST)
    """The time left at the recent pace."""
    metrics: dict[str, float] = Field(default={}, max_length=MAX_METRICS)
    """Further metrics, the recipe's own among them."""

    phase_seconds: dict[str, Seconds] | None = Field(default=None, max_length=16)
    """A train step's recent time in each phase: data, forward, backward, reduction and update."""

    @field_validator("metrics")
    @classmethod
    def _tidy_names(cls, metrics: dict[str, float]) -> dict[str, float]:
        return {printable(name)[:MAX_METRIC_NAME]: value for name, value in metrics.items()}

    def finite(self) -> Self:
        """Without NaN and infinities, which JSON cannot carry."""
        gone = {name: None for name, v in self if isinstance(v, float) and not math.isfinite(v)}
        metrics = {name: value for name, value in self.metrics.items() if math.isfinite(value)}
        return self.model_copy(update={**gone, "metrics": metrics})

    def line(self) -> str:
        total = f"/{self.total_steps}" if self.total_steps else ""
        metrics = {
            "loss": self.loss,
            "accuracy": self.accuracy,
            "lr": self.learning_rate,
            "validation loss": self.validation_loss,
            "validation accuracy": self.validation_accuracy,
            "validation perplexity": self.metrics.get("validationPerplexity"),
            "tokens/s": self.metrics.get("tokensPerSecond"),
        }
        parts = [
            f"{name} {value:.0f}" if 1e4 <= value < 1e9 else f"{name} {value:.4g}"
            for name, value in metrics.items()
            if value is not None
        ]
        eta = [f"ETA {timedelta(seconds=min(self.eta_seconds, 10**9))}"] if self.eta_seconds else []
        return "  ".join([f"step {self.step}{total}", *parts, *eta])

    def step_time(self) -> str:
        """Empty if it is not known."""
        phases = {name: (self.phase_seconds or {}).get(name, 0) for name in STEP_PHASES}
        if not (total := sum(phases.values())):
            return ""
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in phases.items())
        took = f"{total:.2f} s" if total >= 1 else f"{total * 1000:.1f} ms"
        return f"a step takes {took}: {shares}"


RecoveryPhase = Literal["detect", "stop", "restart", "restore", "firstStep"]
_WAYS = {"inPlace": "in place", "handover": "by hand-over", "checkpoint": "from storage"}


class Recovery(Record):
    way: Way
    """Where the state came from: survivors' processes, agents' memory, or the run's folder."""
    step: Counter
    """The step from which training went on."""
    steps_lost: Counter
    """Finished steps that had to be done again."""
    seconds: Seconds
    """From the last step before the fault to the first after it."""
    phase_seconds: dict[str, Seconds] = Field(default={}, max_length=16)
    """That time by phase: detect, stop, restart, restore and firstStep."""

    @field_validator("phase_seconds")
    @classmethod
    def _known_phases(cls, seconds: dict[str, float]) -> dict[str, float]:
        return {phase: seconds.get(phase, 0) for phase in get_args(RecoveryPhase)}

    def line(self) -> str:
        phases = ", ".join(
            f"{phase.replace('firstStep', 'first step')} {value:.2f} s"
            for phase, value in self.phase_seconds.items()
        )
        return (
            f"recovered {_WAYS[self.way]} at step {self.step} in {self.seconds:.2f} s ({phases}),"
            f" {plural(self.steps_lost, 'step')} lost"
        )


class Protection(Record):
    protected: bool
    """Whether training goes on from its last step after a crash."""
    message: Message = ""
    """If not: why, and what would protect it."""

    def line(self) -> str:
        return "protected against crashes" if self.protected else f"not protected: {self.message}"


class Condition(Record):
    type: Literal["Running", "Suspended", "Succeeded", "Failed"]
    """What the condition is about."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in a word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: datetime
    """When status last changed."""


class AvoidedNode(Record):
    name: str
    """The node's."""
    reason: Reason
    """Such as ReportedFaulty, RepeatedFailures, ReplicaMismatch, DeviceCheck or Straggler."""
    message: Message = ""
    """The evidence."""
    worker: Counter | None = None
    """The index of the worker that gave it."""
    since: datetime
    """When the job began to avoid it."""


class Successor(Record):
    """A pod that looks for another node, while the worker that it is to replace keeps its own."""

    incarnation: int
    since: datetime
    seen: bool | None = None


class Slot(Record):
    """The pod that should exist for one worker index."""

    incarnation: int
    seen: bool | None = None
    done: bool | None = None
    avoid_node: str | None = None
    successor: Successor | None = None
    successor_lost_at: datetime | None = None
    stays: bool | None = None
    """Its node is avoided, and no other has been found for it."""


class NodeRecords(Record):
    """What is known about the job's nodes, beside `status.avoidedNodes`."""

    on_trial: tuple[str, int] | None = None
    """A node that is blamed for failures, and the step that the job must pass to bear that out."""
    cleared: dict[str, datetime] = Field(default={})
    """The reasons that have turned out to be the program's, and when."""
    left: list[str] = Field(default=[])
    """Avoided nodes that a worker has left with no successor. That is tried once for each."""
    straggler: tuple[int, int] | None = None
    straggling_since: datetime | None = None
    was_spread: bool | None = None
    crowded_since: datetime | None = None


class DefaultStorage(Record):
    """The chart's storage for jobs that name none."""

    storage: Storage
    secret_name: str | None = None
    """A Secret in the job's namespace, whose keys become the workers' variables."""


class ResultsSlot(Slot):
    """The results pod that should exist, for a job with no storage."""

    without_claim: bool | None = None
    """Its claim never became usable, so it keeps the files on its node's disk."""
    has_run: bool | None = None
    """Whether one has started, since the job began or a node took the last one with it."""
    waiting_since: datetime | None = None


class Bookkeeping(Record):
    """Written before it is acted on, so that the operator can be killed at any instant."""

    slots: list[Slot] = Field(default=[])
    next_incarnation: int = 0
    gang: int = 0
    """The incarnation with which all the workers last started together."""
    culprit: Member | None = None
    crashed_at: datetime | None = None
    crashed_below: int = 0
    """The pods that existed at that crash have lower incarnations."""
    preempted_at: datetime | None = None
    members: list[Member] = Field(default=[])
    quorum: int = 0
    roster_generation: int = 0
    roster_limits: Limits | None = None
    default_storage: DefaultStorage | None = None
    """As it was when the job started."""
    results: ResultsSlot | None = None
    results_trouble: str | None = None
    """Why some or all of the job's files are not kept."""
    nodes: NodeRecords = Field(default_factory=NodeRecords)
    lease: str | None = None
    """NAMESPACE/NAME of the operator's Lease, by which a client can tell a stale status."""
    ledger: Ledger = Field(default_factory=Ledger)
    started: bool = False
    holds_state: bool | None = None
    """A script's workers have had a state to hand over."""
    partitioned_since: datetime | None = None
    """Since then a worker that the operator reaches has been out of its peers' reach."""
    has_secret: bool | None = None
    """Unset for a job that an earlier release started: its pods have none, and keep no files."""
    active_since: datetime | None = None
    active_seconds: float = 0
    waited_seconds: float = 0
    gpus_held: int = 0
    gpus_counted_at: datetime | None = None
    failing_since: datetime | None = None
    partial_since: datetime | None = None
    retry_at: datetime | None = None
    retry_cause: str | None = None
    agent_image: str | None = None
    """What the job's pods copy an agent from. It stays, so that they all have one version."""
    upload_pod: dict[str, Any] | None = None
    """For `lockstep submit`: the parts of a worker's pod spec that let it write to the claim."""
    pins: list[str] | None = None
    """The versions that the first pod installed for spec.requirements. Later pods get these."""
    speaker: tuple[int, int] | None = None
    """The worker of a `Recreate` job whose metrics are shown."""
    saved_step: int | None = None
    save_trouble: str | None = None
    """Why the last checkpoint of a job that is stopping may be missing."""
    warnings: list[int] | None = None
    """Checksums of the workers' warnings that have had their Events."""
    loss_curve: list[tuple[int, float]] | None = None


class Status(Record):
    observed_generation: int | None = None
    """The version of the spec that this status describes."""
    state: State | None = None
    """The conditions in one word. Succeeded and Failed are final."""
    reason: str | None = None
    """Why, in a word."""
    message: str | None = None
    """Why, in the cluster's or the worker's own words."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Running, Suspended, Succeeded and Failed, for kubectl wait."""
    workers: int = 0
    """Workers that are up."""
    spares: int | None = None
    """Spares that are warm, and could take a lost worker's place now."""
    protection: Protection | None = None
    """What a crash would cost. It is known from the first step."""
    survives_node_loss: bool | None = None
    """Whether the training state would survive the loss of any one node right now."""
    avoided_nodes: list[AvoidedNode] = Field(default=[])
    """Nodes that seem faulty. Workers leave them if they can."""
    image: str | None = None
    """The image of every worker, pinned at first start."""
    run_folder: str | None = None
    """Where results go."""
    start_time: datetime | None = None
    """When the operator first started the job."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    failures: int = 0
    """Incidents, each counted once however many ranks it took down."""
    disruptions: int = 0
    """Evictions, deletions, and lost or faulty nodes. These never use up backoffLimit."""
    steps_lost: int = 0
    """Finished steps of a train or InPlace job that were lost, for any reason."""
    gpu_hours: float | None = None
    """GPUs that its pods have held, spares included, times the hours for which they have."""
    goodput: float | None = None
    """The share of the time that went into steps that were kept. Not for Recreate."""
    last_failure: Failure | None = None
    """The rank that failed first in the latest incident."""
    last_recovery: Recovery | None = None
    """How training last went on after a fault."""
    progress: Progress | None = None
    """The latest metrics."""
    bookkeeping: Bookkeeping = Field(
        default_factory=Bookkeeping,
        json_schema_extra={"x-kubernetes-preserve-unknown-fields": True},
    )
    """The operator's memory. Not for other programs: its format may change."""

    def line(self) -> str:
        return f"{self.state} ({self.reason}): {self.message}" if self.state else "new"

    @property
    def finished(self) -> bool:
        return self.state in ("Succeeded", "Failed")

    def copy_for_edit(self) -> Self:
        """Copies just the parts that are edited in place, since this runs for every decision."""
        bookkeeping = self.bookkeeping.model_copy()
        bookkeeping.slots = [slot.model_copy() for slot in bookkeeping.slots]
        bookkeeping.ledger = bookkeeping.ledger.model_copy()
        bookkeeping.nodes = bookkeeping.nodes.model_copy()
        bookkeeping.results = bookkeeping.results and bookkeeping.results.model_copy()
        return self.model_copy(update={"bookkeeping": bookkeeping})
