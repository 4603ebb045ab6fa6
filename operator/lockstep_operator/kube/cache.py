"""What the operator knows of jobs and pods. Of a pod it keeps only a small record."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ValidationError

from lockstep_api import problems
from lockstep_api.job import Job
from lockstep_api.spec import Spec, TooDeep, check_nesting
from lockstep_api.status import Status
from lockstep_operator.kube import names, views
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import kueue
from lockstep_operator.kube.node_health import NodeHealth
from lockstep_operator.kube.node_signals import Signals
from lockstep_operator.policy.model import RESULTS_POD, Refusal, Why, Worker
from lockstep_operator.polling import Poll

Key = tuple[str, str]
"""A namespace and a name."""

_TOMBSTONE_SECONDS = 120
_UNREADABLE = Spec.model_construct()


class PodRecord(NamedTuple):
    namespace: str
    name: str
    uid: str
    version: int
    job_name: str
    job_uid: str
    worker: Worker
    kueue: kueue.Membership | None
    scrape: str | None


class Stuck(NamedTuple):
    """A pod that waits without saying why."""

    uid: str
    asked_at: float
    why: Why | None


@dataclass(slots=True)
class Queued:
    """What the gang scheduler last said of a job with pods that have no node."""

    since: float | None = None
    ask_at: float = 0
    message: str | None = None


@dataclass(slots=True)
class JobRecord:
    job: Job
    version: int
    deleting: bool = False
    problem: str | None = None
    """Why the job cannot be read, though the API server took it."""

    # Lost on a restart, and then found out again.
    poll: Poll = field(default_factory=Poll)
    refusal: Refusal | None = None
    refused_at: float = 0
    results_refusal: str | None = None
    results_refused_at: float = 0
    unsure_of_pods: bool = False
    stuck: Stuck | None = None
    unsaved_since: float | None = None
    gang_outdated: bool = False
    group_removed: bool = False
    queued: Queued = field(default_factory=Queued)

    @property
    def key(self) -> Key:
        return self.job.namespace, self.job.name


def key_of(item: Object) -> Key:
    return item["metadata"]["namespace"], item["metadata"]["name"]


def version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


class Cache:
    """Objects come from watches, lists and answers to writes, in any order. The newest wins."""

    def __init__(self, changed: Callable[[Key], None], signals: Signals) -> None:
        self._changed = changed
        self.nodes = NodeHealth(signals, self._node_changed)
        self.jobs: dict[Key, JobRecord] = {}
        self.pods: dict[tuple[str, str], dict[str, PodRecord]] = {}
        """By namespace and the owner's UID, and then by name."""
        self._owners: dict[Key, set[str]] = {}
        self._deleted: dict[str, float] = {}

    def _node_changed(self, node: str) -> None:
        for key, record in self.jobs.items():
            places = [pod.worker.node for pod in self.pods_of(record.job)]
            if node in places or any(one.name == node for one in record.job.status.avoided_nodes):
                self._changed(key)

    def pods_of(self, job: Job) -> list[PodRecord]:
        """Its workers."""
        pods = self.pods.get((job.namespace, job.uid), {}).values()
        return [pod for pod in pods if pod.worker.index != RESULTS_POD]

    def results_pods_of(self, job: Job) -> list[PodRecord]:
        pods = self.pods.get((job.namespace, job.uid), {}).values()
        return [pod for pod in pods if pod.worker.index == RESULTS_POD]

    def pods_under(self, key: Key) -> list[PodRecord]:
        """With those that deleted jobs of that name have left."""
        return [pod for uid in self._owners.get(key, ()) for pod in self.pods[key[0], uid].values()]

    def put_job(self, item: Object) -> None:
        metadata, key, version = item["metadata"], key_of(item), version_of(item)
        record = self.jobs.get(key)
        if metadata["uid"] in self._deleted or (record and record.version >= version):
            return
        if record is None or record.job.uid != metadata["uid"]:
            job = Job(key[1], key[0], metadata["uid"], _UNREADABLE, generation=0)
            record = self.jobs[key] = JobRecord(job, version)
        record.version, record.deleting = version, "deletionTimestamp" in metadata
        _parse_into(record, item)
        self.nodes.note_job(record.job)
        self._changed(key)

    def drop_job(self, key: Key, uid: str) -> None:
        self._deleted[uid] = time.monotonic()
        if key in self.jobs and self.jobs[key].job.uid == uid:
            del self.jobs[key]
            self._changed(key)

    def put_pod(self, pod: Object) -> None:
        metadata, (namespace, name), version = pod["metadata"], key_of(pod), version_of(pod)
        if not (owner := names.owner_of(pod)) or metadata["uid"] in self._deleted:
            return
        known = self.pods.get((namespace, owner[1]), {}).get(name)
        if known and known.version >= version:
            return
        if not (worker := views.worker_of(pod, owner[1]) or views.results_pod_of(pod)):
            return
        scrape = metadata.get("annotations", {}).get(names.SCRAPE_SWITCH)
        member = kueue.membership_of(metadata)
        record = PodRecord(
            namespace, name, metadata["uid"], version, *owner, worker, member, scrape
        )
        self._owners.setdefault((namespace, owner[0]), set()).add(owner[1])
        self.pods.setdefault((namespace, owner[1]), {})[name] = record
        if known is None or known.worker != worker:
            self._changed((namespace, owner[0]))

    def drop_pod(self, namespace: str, job_uid: str, name: str, uid: str) -> None:
        self._deleted[uid] = time.monotonic()
        pods = self.pods.get((namespace, job_uid), {})
        if name in pods and pods[name].uid == uid:
            self._changed(key := (namespace, pods.pop(name).job_name))
            if not pods:
                del self.pods[namespace, job_uid]
                if owners := self._owners.pop(key, set()) - {job_uid}:
                    self._owners[key] = owners

    def forget_old_deletions(self) -> None:
        since = time.monotonic() - _TOMBSTONE_SECONDS
        self._deleted = {uid: at for uid, at in self._deleted.items() if at > since}


def _parse_into(record: JobRecord, item: Object) -> None:
    """Replaces the Job, so that a reconcile under way keeps the one that it began with."""
    old, generation = record.job, item["metadata"]["generation"]
    spec, status, part = old.spec, old.status, "status"
    try:
        status, part = Status.model_validate(item.get("status", {})), "spec"
        if generation != old.generation or record.problem:
            check_nesting(item["spec"])
            spec, record.refusal = Spec.model_validate(item["spec"]), None
        record.problem = spec.file_clash
    except TooDeep as error:
        record.problem = str(error)
    except ValidationError as error:
        record.problem = problems.describe(error, Spec if part == "spec" else Status, part)
    record.job = Job(old.name, old.namespace, old.uid, spec, status, generation)
