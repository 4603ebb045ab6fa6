from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.client import Object

API_GROUP = "kueue.x-k8s.io"
RETRIABLE = f"{API_GROUP}/retriable-in-group"
"""Kueue holds a group's quota for replacements until one of its pods has this set to "false"."""


def pod_fields(job: Job, queue: str | None) -> Object:
    # In the old group, a pod that exited with 0 would keep its place for ever.
    group = names.name_for(job, "gang", job.status.bookkeeping.gang)
    return {
        "metadata": {
            "labels": {f"{API_GROUP}/queue-name": queue, f"{API_GROUP}/pod-group-name": group},
            "annotations": {f"{API_GROUP}/pod-group-total-count": str(job.spec.pods)},
        }
    }


def pod_group(job: Job, queue: str | None, pod: Object) -> None:
    """The pods' labels are all that Kueue needs."""
