"""A whole TrainingJob, and the part of it that an agent is given."""

from dataclasses import dataclass, field
from typing import Any

from lockstep_api.base import Record
from lockstep_api.ledger import Limits
from lockstep_api.spec import Spec, Storage
from lockstep_api.status import Status
from lockstep_api.train import Train

MAX_NAME_LENGTH = 63  # it becomes a label value


@dataclass(slots=True)
class Job:
    name: str
    namespace: str
    uid: str
    spec: Spec
    status: Status = field(default_factory=Status)
    generation: int = 1

    @property
    def awaits_upload(self) -> bool:
        """`lockstep submit` puts large code in the run's folder before it lets the job start."""
        is_large = self.spec.code is not None and self.spec.code.archive is None
        return is_large and self.spec.suspend and self.status.start_time is None

    @property
    def storage(self) -> Storage | None:
        default = self.status.bookkeeping.default_storage
        return self.spec.storage or (default.storage if default else None)

    @property
    def keeps_admitted_shape(self) -> bool:
        """Kueue deletes a replacement that differs from the pods that an earlier release made."""
        return self.spec.uses_kueue and not self.status.bookkeeping.has_secret

    @property
    def limits(self) -> Limits:
        return Limits(
            backoff_limit=self.spec.backoff_limit,
            fatal_exit_codes=self.spec.fatal_exit_codes,
            hang_timeout_seconds=self.spec.hang_timeout_seconds,
            heartbeat_timeout_seconds=self.spec.heartbeat_timeout_seconds,
        )


class Assignment(Record):
    """What never changes for the agents of a job."""

    name: str
    namespace: str
    uid: str
    processes: int
    durable: bool
    """Whether the run's folder outlives the workers."""
    spec: dict[str, Any]
    """Without the fields that may hold secrets or bulk."""
    gpus_by_resources: bool = False
    """The pod gets GPUs through `resources` or `template`, and not through `gpusPerWorker`."""
    has_device_claims: bool = False
    """Only the pod can tell whether its ResourceClaims hold GPUs or, say, network cards."""

    @classmethod
    def of(cls, job: Job, *, durable: bool) -> "Assignment":
        spec = job.spec.to_wire()
        for private in ("env", "files", "code", "requirements", "template", "command"):
            spec.pop(private, None)
        if job.spec.train:
            # Without defaults, so that an older image accepts a job that uses nothing newer.
            spec["train"] = job.spec.model_dump(mode="json", exclude_defaults=True)["train"]
        return cls(
            name=job.name,
            namespace=job.namespace,
            uid=job.uid,
            processes=job.spec.processes,
            durable=durable,
            spec=spec,
            gpus_by_resources=job.spec.has_gpu_resources,
            has_device_claims=bool(job.spec.device_claims),
        )

    @property
    def uses_gpus(self) -> bool:
        return bool(self.spec["gpusPerWorker"]) or self.gpus_by_resources

    @property
    def is_script(self) -> bool:
        return "train" not in self.spec

    def train(self) -> Train:
        return Train.model_validate(self.spec["train"])
