"""Names, labels and owner references. Part of the job's UID keeps names from being reused."""

from typing import Any

from lockstep_api import API_VERSION, GROUP, JOB_LABEL, JOB_UID_LABEL, KIND, METRICS_PORT
from lockstep_api.job import Job

Object = dict[str, Any]

INCARNATION_LABEL = f"{GROUP}/incarnation"
RESULTS_LABEL = f"{GROUP}/results"
"""On a results pod: its incarnation."""
ROSTER = f"{GROUP}/roster"
ROSTER_GENERATION = f"{GROUP}/roster-generation"
SCRAPE_SWITCH = "prometheus.io/scrape"
SCRAPE = {SCRAPE_SWITCH: "true", "prometheus.io/port": str(METRICS_PORT)}


def name_for(job: Job, *parts: object) -> str:
    """At most 63 characters and without dots, so that it can be a host name or a label."""
    suffix = "-".join(map(str, [*parts, job.uid[:5]]))
    return f"{job.name.replace('.', '-')[: 59 - len(suffix)].rstrip('-')}-{suffix}"


def service_name(job: Job, incarnation: int) -> str:
    """A Service's name must start with a letter."""
    return f"tj-{name_for(job, incarnation)}"


def results_name(job: Job) -> str:
    """Of the results pod's Service and claim."""
    return f"tj-{name_for(job, 'results')}"


def metadata(job: Job, name: str) -> Object:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid}
    return {
        "name": name,
        "namespace": job.namespace,
        "labels": {JOB_LABEL: job.name, JOB_UID_LABEL: job.uid},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }


def owner_of(item: Object) -> tuple[str, str] | None:
    """The name and UID of the TrainingJob that controls it."""
    for owner in item["metadata"].get("ownerReferences", ()):
        if owner.get("controller") and (owner["apiVersion"], owner["kind"]) == (API_VERSION, KIND):
            return owner["name"], owner["uid"]
    return None


def is_owned(item: Object, job: Job) -> bool:
    return owner_of(item) == (job.name, job.uid)
