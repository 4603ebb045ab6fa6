from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.companions import Companion, companion
from lockstep_operator.kube.gangs import minimum

API_GROUP = "scheduling.volcano.sh"


def pod_fields(job: Job, queue: str | None) -> Object:
    annotations = {"scheduling.k8s.io/group-name": names.name_for(job)}
    return {"metadata": {"annotations": annotations}, "spec": {"schedulerName": "volcano"}}


def pod_group(job: Job, queue: str | None, pod: Object) -> Companion:
    spec = {
        "minMember": minimum.members(job),
        "minResources": minimum.resources(job, pod),
        "queue": queue or "default",
    }
    return companion(job, f"{API_GROUP}/v1beta1", "PodGroup", "podgroups", spec=spec)
