"""The least that a job must be given to start."""

from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.pods import requests_of, trainer_of


def members(job: Job) -> int:
    return job.spec.min_workers or job.spec.workers


def resources(job: Job, pod: Object) -> dict[str, str]:
    each = requests_of(trainer_of(pod))
    return {name: f"{amount * members(job):f}" for name, amount in each.items()}
