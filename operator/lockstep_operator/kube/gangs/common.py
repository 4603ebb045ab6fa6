"""What the providers share: the least that a job must be given, and how a group is read."""

from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.pods import requests_of, trainer_of


def group_name(job: Job) -> str:
    return names.name_for(job)


def members(job: Job) -> int:
    return job.spec.min_workers or job.spec.workers


def resources(job: Job, pod: Object) -> dict[str, str]:
    each = requests_of(trainer_of(pod))
    return {name: f"{amount * members(job):f}" for name, amount in each.items()}


def priority(pod: Object) -> Object:
    """Schedulers order and preempt whole groups, by the group's own class."""
    return {"priorityClassName": name} if (name := pod["spec"].get("priorityClassName")) else {}


def condition_message(status: Object, kind: str, holds: str) -> str | None:
    for condition in status.get("conditions") or ():
        if (condition.get("type"), condition.get("status")) == (kind, holds):
            return str(condition.get("message") or condition.get("reason"))
    return None
