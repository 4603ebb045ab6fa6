"""Shows a job on the cluster until it ends."""

import sys
import time

from lockstep_api.status import Status
from lockstep_cli import exit_codes
from lockstep_cli.display import Display
from lockstep_cli.output import print_object
from lockstep_client.cluster import status_of
from lockstep_client.cluster_job import ClusterJob
from lockstep_client.staleness import STALE

_UNSEEN_SECONDS = 15
_LEASE_SECONDS = 10
NO_OPERATOR = "no operator has seen this job: check that Lockstep runs, and watches this namespace"


def follow(job: ClusterJob, format: str | None) -> int:
    where = f"{job.name} -n {job.cluster.namespace}"
    with Display(sys.stderr if format else sys.stdout, workers=1) as display:
        try:
            status = show_until_finished(job, display)
        except KeyboardInterrupt:
            display.say(f"The job continues: lockstep status {where}")
            raise
    if format:
        print_object(job.document, format)
    if status.state != "Succeeded":
        display.say(f"Failed ({status.reason}): {status.message}", "red")
        return exit_codes.FAILED
    display.succeeded(status)
    if status.run_folder:
        display.say(f"For the results: lockstep download {where}")
    return exit_codes.SUCCEEDED


def show_until_finished(job: ClusterJob, display: Display) -> Status:
    began = check_lease_at = time.monotonic()
    before = status_of(job.document)
    for status in job.watch():
        if (failure := status.last_failure) and status.failures > before.failures:
            display.say(failure.headline, "yellow")
            display.say_once("" if failure.is_final else failure.message)
        if status.last_recovery and status.last_recovery != before.last_recovery:
            display.say(status.last_recovery.line())
        before = status
        if status.state:
            display.show(status)
        elif time.monotonic() - began > _UNSEEN_SECONDS:
            display.say_once(NO_OPERATOR, "yellow")
        if time.monotonic() >= check_lease_at:
            check_lease_at = time.monotonic() + _LEASE_SECONDS
            if job.is_stale():
                display.say_once(f"warning: {STALE}", "yellow")
    return before
