"""The gang scheduling of kube-scheduler itself. Its alpha versions have other shapes."""

from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import common
from lockstep_operator.kube.gangs.common import group_name as group_name

API_GROUP, PLURAL = "scheduling.k8s.io", "podgroups"
VERSIONS: tuple[str, ...] = ("v1beta1",)


def pod_fields(job: Job, queue: str | None) -> Object:
    return {"spec": {"schedulingGroup": {"podGroupName": group_name(job)}}}


def group_spec(job: Job, queue: str | None, pod: Object) -> Object:
    return {"schedulingPolicy": {"gang": {"minCount": common.members(job)}}, **common.priority(pod)}


def why_waiting(status: Object, events: list[Object]) -> str | None:
    return common.condition_message(status, "PodGroupInitiallyScheduled", "False")
