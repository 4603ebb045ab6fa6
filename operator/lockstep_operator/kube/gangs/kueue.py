from typing import NamedTuple

from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import common

API_GROUP, PLURAL = "kueue.x-k8s.io", "workloads"
VERSIONS: tuple[str, ...] = ("v1beta2", "v1beta1")
QUEUE_LABEL = f"{API_GROUP}/queue-name"
FINALIZER = f"{API_GROUP}/managed"
RETRIABLE = f"{API_GROUP}/retriable-in-group"
"""Kueue holds a group's quota for replacements until one of its pods has this set to "false"."""
_GROUP_LABEL = f"{API_GROUP}/pod-group-name"


class Membership(NamedTuple):
    """What a pod is to Kueue."""

    group: str
    """Also the name of the group's Workload."""
    is_retriable: bool
    has_finalizer: bool


def membership_of(metadata: Object) -> Membership | None:
    if not (group := metadata.get("labels", {}).get(_GROUP_LABEL)):
        return None
    is_retriable = RETRIABLE not in metadata.get("annotations", {})
    return Membership(group, is_retriable, FINALIZER in metadata.get("finalizers", ()))


def group_name(job: Job) -> str:
    # In the old group, a pod that exited with 0 would keep its place for ever.
    return names.name_for(job, "gang", job.status.bookkeeping.gang)


def pod_fields(job: Job, queue: str | None) -> Object:
    return {
        "metadata": {
            "labels": {QUEUE_LABEL: queue, _GROUP_LABEL: group_name(job)},
            "annotations": {f"{API_GROUP}/pod-group-total-count": str(job.spec.pods)},
        }
    }


def group_spec(job: Job, queue: str | None, pod: Object) -> None:
    """Kueue makes a Workload from the pods' labels."""


def why_waiting(status: Object, events: list[Object]) -> str | None:
    if not any(one.get("type") == "QuotaReserved" for one in status.get("conditions") or ()):
        # Kueue writes nothing on a Workload while one that is like it, or ahead of it, has no room.
        return "Kueue has not yet tried to admit the job: it waits behind others in its queue"
    checks = [
        f"admission check {check['name']} is {check.get('state')}: {check.get('message', '')}"
        for check in status.get("admissionChecks") or ()
        if check.get("state") != "Ready"
    ]
    return (
        common.condition_message(status, "QuotaReserved", "False")
        or common.condition_message(status, "Evicted", "True")
        or "; ".join(checks)
        or common.condition_message(status, "Admitted", "False")
    )
