from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import common
from lockstep_operator.kube.gangs.common import group_name as group_name

API_GROUP, PLURAL = "scheduling.run.ai", "podgroups"
VERSIONS: tuple[str, ...] = ("v2alpha2",)


def pod_fields(job: Job, queue: str | None) -> Object:
    annotations = {"pod-group-name": group_name(job), "kai.scheduler/skip-podgrouper": "true"}
    return {
        "metadata": {"annotations": annotations, "labels": {"kai.scheduler/queue": queue}},
        "spec": {"schedulerName": "kai-scheduler"},
    }


def group_spec(job: Job, queue: str | None, pod: Object) -> Object:
    return {"minMember": common.members(job), "queue": queue, **common.priority(pod)}


def why_waiting(status: Object, events: list[Object]) -> str | None:
    latest: Object = (status.get("schedulingConditions") or [{}])[-1]
    reasons = [one.get("message", "") for one in latest.get("reasons") or ()]
    return "; ".join(filter(None, reasons)) or latest.get("message")
