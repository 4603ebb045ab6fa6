"""`spec`: what a TrainingJob asks for."""

import contextlib
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import Field

from lockstep_api import CONTAINER
from lockstep_api.base import Input, Rule, at_most_one, exactly_one, unchanged
from lockstep_api.ledger import HEARTBEAT_TIMEOUT_SECONDS
from lockstep_api.stores import URL_PATTERN
from lockstep_api.train import Count, Text, Train, Whole

MAX_WORKERS = 1024
MAX_SPARES = 64
MAX_DEPTH = 64
MAX_FILES = 100  # any more, and the rule on their total size is over the cost limit of CEL
MAX_FILE_BYTES = 200 * 1024
# The whole object is stored again with every change of its status.
MAX_INLINE_ARCHIVE_BYTES = 256 * 1024
MAX_REQUIREMENTS = 1000
MAX_REQUIREMENT_LENGTH = 32768  # a package's line in a lock file has a hash for each of its wheels

# Segments of ordinary characters; none is "." or starts with "..".
_SEGMENT = "[.]?[A-Za-z0-9_+=@-][A-Za-z0-9_.+=@ -]*"
RELATIVE_PATH = f"^{_SEGMENT}(/{_SEGMENT})*$"
RelativePath = Annotated[str, Field(max_length=253, pattern=RELATIVE_PATH)]
ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Quantity = int | float | str
_GPU_RESOURCE = re.compile(r"(nvidia|amd)\.com/(gpu|mig-.+)")

_GPU_CLAIM = re.compile(r"^(?!.*\b(rdma|nics?|net|network)\b).*\bgpus?\b")
_BAD_TEMPLATE = LookupError, TypeError, ValueError  # which the API server's dry run explains


class TooDeep(Exception):
    pass


def check_nesting(spec: dict[str, Any]) -> None:
    """Before anything that recurses over the free-form fields."""
    level: list[Any] = [spec]
    for _ in range(MAX_DEPTH):
        inside = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return
    raise TooDeep(f"spec is nested more than {MAX_DEPTH} levels deep: flatten it")


class Resources(Input):
    requests: dict[str, Quantity] | None = None
    """What the scheduler reserves."""
    limits: dict[str, Quantity] | None = None
    """What a worker may not exceed."""


class EnvVar(Input):
    name: str = Field(max_length=253, pattern=r"^[!-<>-~]+$")
    """The variable's name."""
    value: str | None = Field(default=None, max_length=32768)
    """Its text."""
    value_from: dict[str, Any] | None = None
    """Where to read it, as on a container: secretKeyRef, configMapKeyRef, fieldRef."""

    rules = (at_most_one("value", "valueFrom"),)


class Mount(Input):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the job's namespace."""
    mount_path: str = Field(max_length=1024, pattern=r"^/[^:]+$")
    """Where it appears: an absolute path."""
    sub_path: RelativePath | None = None
    """Mount only this folder of the claim."""
    read_only: bool = False
    """Refuse writes."""


class Storage(Input):
    claim_name: ObjectName | None = None
    """A ReadWriteMany PersistentVolumeClaim."""
    url: str | None = Field(default=None, max_length=1024, pattern=URL_PATTERN)
    """s3://bucket/prefix, gs://bucket/prefix or az://container/prefix."""
    path: RelativePath | None = None
    """The run's folder inside it. Default: a new one. An existing one is resumed."""

    rules = (exactly_one("claimName", "url"),)


class Code(Input):
    sha256: str = Field(max_length=64, pattern=r"^[0-9a-f]{64}$")
    """The checksum of the project's zip archive."""
    archive: str | None = Field(default=None, max_length=MAX_INLINE_ARCHIVE_BYTES * 4 // 3 + 4)
    """The archive in base64, up to 256 KiB. A larger one is code/SHA256.zip in the run's folder."""


class Scheduling(Input):
    provider: Literal["kueue", "volcano", "coscheduling", "kai", "kubernetes"]
    """The gang scheduler, which must be installed."""
    queue: ObjectName | None = None
    """The queue to wait in. Required by kueue and kai."""
    scheduler_name: ObjectName | None = None
    """The scheduler's name, if it was installed under another than its usual one."""

    rules = (
        Rule(
            "kueue and kai need a queue",
            "has(self.queue) || !(self.provider in ['kueue', 'kai'])",
            lambda self: self.queue or self.provider not in ("kueue", "kai"),
        ),
        Rule(
            "coscheduling has no queues: remove queue",
            "!has(self.queue) || self.provider != 'coscheduling'",
            lambda self: not self.queue or self.provider != "coscheduling",
        ),
        Rule(
            "kubernetes has no queues: remove queue",
            "!has(self.queue) || self.provider != 'kubernetes'",
            lambda self: not self.queue or self.provider != "kubernetes",
        ),
    )


_FIXED = (
    "gpusPerWorker gpuResource processesPerWorker image env files code requirements mounts storage"
    " scheduling command restartStrategy autoResume allowInexactRecovery train spares"
)
_USES_KUEUE = "has(self.scheduling) && self.scheduling.provider == 'kueue'"


class Spec(Input):
    workers: WorkerCount = 1
    """The number of pods. kubectl scale changes it."""
    min_workers: WorkerCount | None = None
    """Keep training while this many are up. Not with command or Kueue."""
    spares: int = Field(default=0, ge=0, le=MAX_SPARES)
    """Further pods, kept warm, that take a lost worker's place at once."""
    gpus_per_worker: int = Field(default=0, ge=0, le=1024)
    """GPUs for each pod."""
    gpu_resource: Text | None = None
    """The resource that counts GPUs. Default: the chart's, nvidia.com/gpu."""
    processes_per_worker: int | None = Field(default=None, ge=1, le=64)
    """Training processes in each pod. Default: one per GPU, or 1."""
    image: str | None = Field(default=None, max_length=1024, pattern=r"^\S+$")
    """Default: the chart's trainer image. For train, it must have Lockstep installed."""
    resources: Resources | None = None
    """As on a container."""
    env: list[EnvVar] = Field(default=[], max_length=256)
    """As on a container."""
    files: dict[str, Annotated[str, Field(max_length=MAX_FILE_BYTES)]] = Field(
        default={}, max_length=MAX_FILES
    )
    """Text by relative path, 200 KiB in all. It fills the working directory and is importable."""
    code: Code | None = None
    """A project that does not fit in files, in its place. lockstep submit sets it."""
    requirements: list[Annotated[str, Field(max_length=MAX_REQUIREMENT_LENGTH)]] | None = Field(
        default=None, max_length=MAX_REQUIREMENTS
    )
    """Lines of a requirements.txt, such as peft>=0.13. Each pod installs them before it starts."""
    mounts: list[Mount] = Field(default=[], max_length=32)
    """Claims to mount, such as data sets."""
    storage: Storage | None = None
    """Where the run's folder lives. Default: the chart's, or else a pod that goes with the job."""
    template: dict[str, Any] | None = None
    """A pod template merged over Lockstep's, lists by name. Lockstep's container is "trainer"."""
    scheduling: Scheduling | None = None
    """Start all workers or none, through a gang scheduler."""
    suspend: bool = False
    """Stop the workers and keep the job."""
    backoff_limit: Whole = 3
    """Failures tolerated since the job last passed its furthest step."""
    fatal_exit_codes: list[Annotated[int, Field(ge=1, le=255)]] = Field(default=[], max_length=255)
    """Exit codes that fail the job at once."""
    hang_timeout_seconds: Whole = 600
    """Replace what makes no progress for this long. Armed by the first step or report; 0 is off."""
    heartbeat_timeout_seconds: int = Field(default=HEARTBEAT_TIMEOUT_SECONDS, ge=2, le=3600)
    """Replace a train or InPlace worker that has not been heard from for this long."""
    start_deadline_seconds: Count | None = None
    """Fail if the job has not started after this long. Paused while suspended."""
    active_deadline_seconds: Count | None = None
    """Fail if the job has not finished after this long. Paused while suspended."""
    ttl_seconds_after_finished: Whole | None = None
    """Delete the job this long after it ends."""
    command: list[Annotated[str, Field(max_length=32768)]] | None = Field(
        default=None, min_length=1, max_length=256
    )
    """A program of your own."""
    restart_strategy: Literal["Recreate", "InPlace"] = "Recreate"
    """For command. After a fault, Recreate replaces all pods; InPlace restarts their processes."""
    auto_resume: bool = True
    """For InPlace. A Hugging Face or Lightning Trainer recovers with no changed line."""
    allow_inexact_recovery: bool = False
    """For InPlace. Go on, with a warning, where a recovery would change the script's result."""
    train: Train | None = None
    """Train a recipe with Lockstep's loop."""

    rules = (
        exactly_one("command", "train"),
        at_most_one("minWorkers", "command"),
        Rule(
            "restartStrategy is for command: remove it, since train always restarts in place",
            "self.restartStrategy != 'InPlace' || has(self.command)",
            lambda self: self.restart_strategy != "InPlace" or self.command,
        ),
        Rule(
            "a command job can have spares only with restartStrategy: InPlace",
            "self.spares == 0 || has(self.train) || self.restartStrategy == 'InPlace'",
            lambda self: not self.spares or self.has_agent,
        ),
        Rule(
            "minWorkers must not exceed workers",
            "!has(self.minWorkers) || self.minWorkers <= self.workers",
            lambda self: (self.min_workers or 1) <= self.workers,
        ),
        Rule(
            "minWorkers does not work with kueue, which admits groups of a fixed size",
            f"!has(self.minWorkers) || !({_USES_KUEUE})",
            lambda self: not (self.min_workers and self.uses_kueue),
        ),
        Rule(
            "processesPerWorker must not exceed gpusPerWorker: train needs a GPU for each process",
            "!has(self.train) || !has(self.processesPerWorker) || self.gpusPerWorker == 0"
            " || self.processesPerWorker <= self.gpusPerWorker",
            lambda self: not self.train or not 0 < self.gpus_per_worker < self.processes,
        ),
        Rule(
            "files may hold 200 KiB in all: put larger code in an image or a mount",
            "!has(self.files)"
            f" || self.files.map(path, size(bytes(self.files[path]))).sum() <= {MAX_FILE_BYTES}",
            lambda self: sum(len(text.encode()) for text in self.files.values()) <= MAX_FILE_BYTES,
        ),
        Rule(
            "files must be named by plain relative paths of up to 253 characters, like src/net.py",
            "!has(self.files)"
            f" || self.files.all(path, size(path) <= 253 && path.matches('{RELATIVE_PATH}'))",
            lambda self: all(len(p) <= 253 and re.fullmatch(RELATIVE_PATH, p) for p in self.files),
        ),
        Rule(
            "set at most one of files and code",
            "!has(self.code) || !has(self.files) || size(self.files) == 0",
            lambda self: not (self.code and self.files),
        ),
        Rule(
            "code with no archive is read from the run's folder: set storage",
            "!has(self.code) || has(self.code.archive) || has(self.storage)",
            lambda self: not self.code or self.code.archive is not None or self.storage,
        ),
        *(
            Rule(f"{field} cannot be changed: create a new job", unchanged(field))
            for field in _FIXED.split()
        ),
        *(
            Rule(
                f"{field} can be changed only while the job is suspended",
                f"oldSelf.suspend || {unchanged(field)}",
            )
            for field in ("resources", "template")
        ),
        Rule(
            "with kueue, workers can be changed only while the job is suspended",
            f"oldSelf.suspend || self.workers == oldSelf.workers || !({_USES_KUEUE})",
        ),
    )

    @property
    def has_agent(self) -> bool:
        """Whether an agent starts the pods' processes, so that a fault replaces no other pod."""
        return self.train is not None or self.restart_strategy == "InPlace"

    @property
    def pods(self) -> int:
        return self.workers + self.spares

    @property
    def needs_setup(self) -> bool:
        """Whether a pod unpacks or installs something before its trainer starts."""
        return bool(self.code or self.requirements)

    @property
    def copies_agent(self) -> bool:
        """Whether a pod runs code of Lockstep's that the job's image may lack."""
        return self.needs_setup or (self.command is not None and not self.runs_entrypoint)

    @property
    def runs_entrypoint(self) -> bool:
        """Whether the template clears the command, so that only the image knows what runs."""
        with contextlib.suppress(*_BAD_TEMPLATE):
            return not self._template_trainer()["command"]
        return False

    @property
    def processes(self) -> int:
        return self.processes_per_worker or max(1, self.gpus_per_worker)

    @property
    def _gpu_limits(self) -> list[Quantity]:
        limits = dict((self.resources and self.resources.limits) or {})
        with contextlib.suppress(*_BAD_TEMPLATE):
            limits |= self._template_resources()["limits"]
        return [
            count
            for name, count in limits.items()
            if (name == self.gpu_resource or _GPU_RESOURCE.match(name))
            and count not in (0, "0", None)
        ]

    @property
    def has_gpu_resources(self) -> bool:
        """Whether `resources` or the template gives the trainer container a GPU."""
        return any(map(_GPU_CLAIM.search, self.device_claims)) or bool(self._gpu_limits)

    @property
    def gpus(self) -> int:
        """In each pod, however it asks for them. With a ResourceClaim, one for each process."""
        counted = sum(int(str(one)) for one in self._gpu_limits if str(one).isdecimal())
        return self.gpus_per_worker or counted or self.processes * self.has_gpu_resources

    @property
    def device_claims(self) -> list[str]:
        """The names that the trainer's ResourceClaims go by, in the pod and in the namespace."""
        with contextlib.suppress(*_BAD_TEMPLATE):
            used = {claim["name"] for claim in self._template_resources()["claims"]}
            claims = (self.template or {})["spec"]["resourceClaims"]
            return [str(name) for one in claims if one["name"] in used for name in one.values()]
        return []

    def _template_resources(self) -> Any:
        return self._template_trainer()["resources"]

    def _template_trainer(self) -> Any:
        containers = (self.template or {})["spec"]["containers"]
        return {one["name"]: one for one in containers}[CONTAINER]

    @property
    def file_clash(self) -> str | None:
        """Not among the rules: comparing every pair of paths is over CEL's cost limit."""
        for path in self.files:
            for parent in PurePosixPath(path).parents:
                if str(parent) in self.files:
                    return (
                        f"spec.files: {parent} is both a file and the folder of {path}: rename one"
                    )
        return None

    @property
    def uses_kueue(self) -> bool:
        return self.scheduling is not None and self.scheduling.provider == "kueue"
