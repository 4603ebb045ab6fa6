"""The objects that a job's pods need beside them."""

from typing import NamedTuple

from lockstep_api import JOB_UID_LABEL, MASTER_PORT, METRICS_PORT, WORKER_LABEL
from lockstep_api.job import Assignment, Job
from lockstep_api.project import Setup
from lockstep_operator.kube import names, volumes
from lockstep_operator.kube.client import Object, path_of


class Companion(NamedTuple):
    plural: str
    body: Object

    @property
    def collection(self) -> str:
        return path_of(self.body["apiVersion"], self.plural, self.body["metadata"]["namespace"])

    @property
    def path(self) -> str:
        return f"{self.collection}/{self.body['metadata']['name']}"


def companion(
    job: Job, api_version: str, kind: str, plural: str, name: str = "", **rest: object
) -> Companion:
    metadata = names.metadata(job, name or names.name_for(job))
    return Companion(
        plural, {"apiVersion": api_version, "kind": kind, "metadata": metadata, **rest}
    )


def config_map(job: Job) -> Companion:
    data = {key: job.spec.files[path] for path, key in volumes.file_keys(job).items()}
    if job.spec.has_agent:
        data["job.json"] = Assignment.of(job, durable=job.spec.storage is not None).to_json()
    if job.spec.needs_setup:
        data["setup.json"] = Setup.of(job.spec).to_json()
    return companion(job, "v1", "ConfigMap", "configmaps", data=data, immutable=True)


def network_policy(job: Job) -> Companion:
    """gloo and NCCL pick their own ports, so the job's pods may use any."""
    own_pods = {"matchLabels": {JOB_UID_LABEL: job.uid}}
    spec = {
        "podSelector": own_pods,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own_pods}]}, {"ports": [{"port": METRICS_PORT}]}],
    }
    return companion(job, "networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", spec=spec)


def service(job: Job, incarnation: int) -> Companion:
    """An address instead of a name, which DNS would cache; and a new one for each attempt."""
    selector = {
        JOB_UID_LABEL: job.uid,
        WORKER_LABEL: "0",
        names.INCARNATION_LABEL: str(incarnation),
    }
    spec = {
        "selector": selector,
        "ports": [{"name": "rendezvous", "port": MASTER_PORT}],
        "publishNotReadyAddresses": True,
    }
    return companion(
        job, "v1", "Service", "services", names.service_name(job, incarnation), spec=spec
    )
