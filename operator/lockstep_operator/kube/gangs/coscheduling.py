from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import common
from lockstep_operator.kube.gangs.common import group_name as group_name

API_GROUP, PLURAL = "scheduling.x-k8s.io", "podgroups"
VERSIONS: tuple[str, ...] = ("v1alpha1",)


def pod_fields(job: Job, queue: str | None) -> Object:
    return {
        "metadata": {"labels": {f"{API_GROUP}/pod-group": group_name(job)}},
        "spec": {"schedulerName": "scheduler-plugins-scheduler"},
    }


def group_spec(job: Job, queue: str | None, pod: Object) -> Object:
    """It has no priority of its own: the pods' counts."""
    return {"minMember": common.members(job), "minResources": common.resources(job, pod)}


def why_waiting(status: Object, events: list[Object]) -> None:
    """It says why on the pods."""
