from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.companions import Companion, companion
from lockstep_operator.kube.gangs import minimum

API_GROUP = "scheduling.x-k8s.io"


def pod_fields(job: Job, queue: str | None) -> Object:
    return {
        "metadata": {"labels": {f"{API_GROUP}/pod-group": names.name_for(job)}},
        "spec": {"schedulerName": "scheduler-plugins-scheduler"},
    }


def pod_group(job: Job, queue: str | None, pod: Object) -> Companion:
    spec = {"minMember": minimum.members(job), "minResources": minimum.resources(job, pod)}
    return companion(job, f"{API_GROUP}/v1alpha1", "PodGroup", "podgroups", spec=spec)
