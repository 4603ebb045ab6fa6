"""Shows a job on the cluster until it ends."""

import sys
import time

from lockstep_api.status import Status
from lockstep_cli import errors
from lockstep_cli.cluster import ApiError, Cluster, Object
from lockstep_cli.display import Display
from lockstep_cli.output import print_object
from lockstep_cli.staleness import STALE, is_stale

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 60
_UNSEEN_SECONDS = 15
_LEASE_SECONDS = 10
NO_OPERATOR = "no operator has seen this job: check that Lockstep runs, and watches this namespace"


def status_of(job: Object) -> Status:
    return Status.model_validate(job.get("status", {}))


def follow(cluster: Cluster, job: Object, format: str | None) -> int:
    name = job["metadata"]["name"]
    with Display(sys.stderr if format else sys.stdout, workers=1) as display:
        try:
            job = watch(cluster, job, display)
        except KeyboardInterrupt:
            display.say(f"The job continues: lockstep status {name} -n {cluster.namespace}")
            raise
    status = status_of(job)
    if format:
        print_object(job, format)
    if status.state != "Succeeded":
        display.say(f"Failed ({status.reason}): {status.message}", "red")
        return errors.FAILED
    display.succeeded(status)
    if status.run_folder:
        display.say(f"For the results: lockstep download {name} -n {cluster.namespace}")
    return errors.SUCCEEDED


def watch(cluster: Cluster, job: Object, display: Display) -> Object:
    began = answered_at = time.monotonic()
    check_lease_at = began
    incidents, recovery = status_of(job).failures, status_of(job).last_recovery
    while True:
        status = status_of(job)
        if (failure := status.last_failure) and status.failures > incidents:
            display.say(failure.headline, "yellow")
            display.say_once("" if failure.is_final else failure.message)
        if status.last_recovery and status.last_recovery != recovery:
            display.say(status.last_recovery.line())
        incidents, recovery = status.failures, status.last_recovery
        if status.state:
            display.show(status)
        elif time.monotonic() - began > _UNSEEN_SECONDS:
            display.say_once(NO_OPERATOR, "yellow")
        if status.finished:
            return job
        if time.monotonic() >= check_lease_at:
            check_lease_at = time.monotonic() + _LEASE_SECONDS
            if is_stale(cluster, status):
                display.say_once(f"warning: {STALE}", "yellow")
        time.sleep(_POLL_SECONDS)
        try:
            job, answered_at = cluster.job(job["metadata"]["name"]), time.monotonic()
        except ApiError as error:
            may_pass = error.status in (0, 429) or error.status >= 500
            if not may_pass or time.monotonic() - answered_at > _PATIENCE_SECONDS:
                raise
