"""Puts a project's archive into the run's folder of a job that waits for it, suspended."""

import time
from pathlib import Path

from lockstep_api.project import archive_name
from lockstep_api.spec import Code
from lockstep_api.stores import scheme_of
from lockstep_client import buckets, claims
from lockstep_client.cluster import Cluster, Object, status_of
from lockstep_client.errors import LockstepError

_OPERATOR_SECONDS = 60


def upload(cluster: Cluster, job: Object, archive: Path) -> None:
    location, like = _destination(cluster, job)
    name = archive_name(Code.model_validate(job["spec"]["code"]))
    if scheme_of(location):
        buckets.copy_in(location, archive, name)
        return
    with claims.writer_pod(cluster, location, like, job) as pod:
        claims.copy_in(cluster, pod, archive, name)


def _destination(cluster: Cluster, job: Object) -> tuple[str, Object]:
    """Only the operator knows what its chart adds to a worker's pod."""
    deadline = time.monotonic() + _OPERATOR_SECONDS
    while not ((status := status_of(job)).run_folder and status.bookkeeping.upload_pod):
        if status.finished:
            raise LockstepError(f"the job failed: {status.message}")
        if time.monotonic() > deadline:
            raise LockstepError(
                f"no operator saw the job in {_OPERATOR_SECONDS} s: check that Lockstep's"
                f" operator runs and watches namespace {cluster.namespace}"
            )
        time.sleep(0.2)
        job = cluster.job(job["metadata"]["name"])
    return status.run_folder, status.bookkeeping.upload_pod
