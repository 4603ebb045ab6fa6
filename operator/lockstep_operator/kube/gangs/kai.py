from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.companions import Companion, companion
from lockstep_operator.kube.gangs import minimum

API_GROUP = "scheduling.run.ai"


def pod_fields(job: Job, queue: str | None) -> Object:
    annotations = {"pod-group-name": names.name_for(job), "kai.scheduler/skip-podgrouper": "true"}
    return {
        "metadata": {"annotations": annotations, "labels": {"kai.scheduler/queue": queue}},
        "spec": {"schedulerName": "kai-scheduler"},
    }


def pod_group(job: Job, queue: str | None, pod: Object) -> Companion:
    spec = {"minMember": minimum.members(job), "queue": queue}
    return companion(job, f"{API_GROUP}/v2alpha2", "PodGroup", "podgroups", spec=spec)
