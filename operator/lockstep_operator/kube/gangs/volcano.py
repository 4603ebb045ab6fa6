from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import common
from lockstep_operator.kube.gangs.common import group_name as group_name

API_GROUP, PLURAL = "scheduling.volcano.sh", "podgroups"
VERSIONS: tuple[str, ...] = ("v1beta1",)


def pod_fields(job: Job, queue: str | None) -> Object:
    annotations = {"scheduling.k8s.io/group-name": group_name(job)}
    return {"metadata": {"annotations": annotations}, "spec": {"schedulerName": "volcano"}}


def group_spec(job: Job, queue: str | None, pod: Object) -> Object:
    return {
        "minMember": common.members(job),
        "minResources": common.resources(job, pod),
        "queue": queue or "default",
        **common.priority(pod),
    }


def why_waiting(status: Object, events: list[Object]) -> str | None:
    """Why the queue does not take a group in is said only in an Event of type Normal."""
    refusals = [
        e for e in events if (e.get("type"), e.get("reason")) == ("Normal", "Unschedulable")
    ]
    if refusals and status.get("phase") == "Pending":
        return str(refusals[-1].get("message"))
    return common.condition_message(status, "Unschedulable", "True")
