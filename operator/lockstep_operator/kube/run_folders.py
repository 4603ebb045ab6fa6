"""Which storage a job that has not started will get, and whether another job has its folder."""

import dataclasses
from collections.abc import Iterable

from lockstep_api.job import Job
from lockstep_operator.kube import volumes
from lockstep_operator.kube.cache import JobRecord
from lockstep_operator.kube.settings import Settings


def with_default_storage(job: Job, settings: Settings) -> Job:
    """A job that has started keeps what it had, whatever the chart says later."""
    if job.status.start_time or job.spec.storage:
        return job
    status = job.status.copy_for_edit()
    status.bookkeeping.default_storage = settings.default_storage
    return dataclasses.replace(job, status=status)


def holder_of_folder(job: Job, records: Iterable[JobRecord]) -> str | None:
    """A suspended job holds no lock on its folder, but means to come back to it."""
    storage = job.spec.storage
    if job.status.start_time or not (storage and storage.path):
        return None
    folder = volumes.run_folder(job)
    for record in records:
        other, is_neighbour = record.job, record.job.namespace == job.namespace
        is_alive = other.status.start_time and not (other.status.finished or record.deleting)
        is_same = other.status.run_folder == folder and (is_neighbour or storage.url)
        if is_alive and is_same and (record.problem or not _may_share(job, other)):
            return f"job {other.name}" if is_neighbour else "a job in another namespace"
    return None


def _may_share(job: Job, other: Job) -> bool:
    """`Recreate` jobs that run side by side, as in a sweep, name their own files."""
    return not (other.spec.suspend or (job.spec.has_agent and other.spec.has_agent))
