"""What the policy sees and what it asks for, in terms that fit pods and processes alike."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from lockstep_api.report import Report
from lockstep_api.roster import Roster, WorkerId
from lockstep_api.status import DefaultStorage, Status

RESULTS_POD = -1
"""The index by which the policy knows the pod that keeps the files of a job with no storage."""


class Why(NamedTuple):
    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    at: datetime
    reason: str = "Error"
    message: str = ""
    report: Report | None = None


@dataclass(frozen=True, slots=True)
class Worker:
    index: int
    incarnation: int
    node: str | None = None
    address: str | None = None
    """host:port of its agent; set once the trainer runs."""
    http: tuple[str, int] | None = None
    """Where it serves its report and its metrics."""
    warm: bool = False
    waiting: Why | None = None
    """Why the trainer has not started, when something is in its way."""
    exit: Exit | None = None
    lingering: bool = False
    """The trainer has exited, but something beside it still runs."""
    delete_by: datetime | None = None
    """Set once it is being deleted: the end of its grace period."""
    disruption: Why | None = None
    node_lost: bool = False
    preempted: bool = False
    roster_generation: int = 0
    pins: list[str] | None = None
    """The versions that it installed, if it was free to choose them."""
    location: str | None = None
    """Of a results pod: where a download finds its files."""
    unhealthy_device: str | None = None
    """What the kubelet says of a device that it has given the pod."""

    @property
    def id(self) -> WorkerId:
        return self.index, self.incarnation

    @property
    def running(self) -> bool:
        return self.address is not None and self.exit is None

    @property
    def deleting(self) -> bool:
        return self.delete_by is not None


@dataclass(frozen=True, slots=True)
class Refusal:
    """The cluster would not create something that the job needs."""

    why: Why
    is_invalid: bool = False
    """The answer was that the pod itself is wrong. Webhooks give that for any refusal."""


@dataclass(frozen=True, slots=True)
class Nodes:
    """What a driver knows of the cluster's machines."""

    faulty: Mapping[str, str] = field(default_factory=dict)
    """Those that the cluster reports, each with its signal."""
    suspects: Collection[str] = ()
    """Those that jobs have lately left on their own evidence."""
    are_all_faulty: bool = False


@dataclass(frozen=True, slots=True)
class Facts:
    """What a driver knows beyond the job and its workers."""

    default_image: str | None = None
    agent_image: str | None = None
    run_folder: str | None = None
    upload_pod: dict[str, Any] | None = None
    durable: bool = False
    default_storage: DefaultStorage | None = None
    folder_holder: str | None = None
    """An unfinished job that has started in the same run folder, in words."""
    lease: str | None = None
    results_pods: tuple[Worker, ...] = ()
    results_refusal: str | None = None
    """Why the cluster would not create the results pod."""
    report: Report | None = None
    cut_off: frozenset[WorkerId] = frozenset()
    """Workers that neither their peers nor the driver can reach."""
    partitioned: frozenset[WorkerId] = frozenset()
    """Workers that the driver can reach, and their peers cannot."""
    is_silent: bool = False
    """The driver could reach the job's workers before, and now reaches none."""
    refusal: Refusal | None = None
    queue_message: str | None = None
    """The gang scheduler's own words for why it holds workers back."""
    nodes: Nodes | None = None
    """None if all workers run on one machine, and so cannot move."""


@dataclass(frozen=True, slots=True)
class Create:
    index: int
    incarnation: int
    avoid_node: str | None = None
    """One that this worker has just left, or lost."""
    suspect_nodes: tuple[str, ...] = ()
    """It goes to one of these only if no other has room."""
    forbidden_nodes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Delete:
    worker: WorkerId


@dataclass(frozen=True, slots=True)
class Publish:
    leader: WorkerId
    roster: Roster


@dataclass(frozen=True, slots=True)
class DeleteJob:
    pass


Action = Create | Delete | Publish | DeleteJob


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


class Decision(NamedTuple):
    status: Status
    actions: list[Action]
    events: list[Event]
    wake_at: datetime | None
