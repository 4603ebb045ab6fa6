"""The objects that a job's pods need beside them."""

import re
import secrets
from typing import NamedTuple

from lockstep_api import JOB_UID_LABEL, MASTER_PORT, METRICS_PORT, SECRET_VARIABLE, WORKER_LABEL
from lockstep_api.job import Assignment, Job
from lockstep_api.project import Setup
from lockstep_operator.kube import names, volumes
from lockstep_operator.kube.client import ApiError, Client, Object, path_of
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.environment import settings_of
from lockstep_operator.policy.model import Refusal, Why

# Those of torchrun's c10d backend, Kubeflow, torch's tutorials and Ray, and the next after ours.
_USUAL_PORTS = (29400, 23456, 12355, 6379, MASTER_PORT + 1, MASTER_PORT + 2)
# After the word "port", after a variable and a colon, or beside the master's address in code.
_PORT = re.compile(
    r"""(?ix) (?: port [\W_]{0,4} | \$ [({]? \w+ [)}]? "? :
    | (?:addr|host) \w* [^\w\s]{0,4} [:,] [ "']{0,2} )
    (\d{2,5}) \b"""
)
_MAX_MENTIONED_PORTS = 64


class Refused(Exception):
    def __init__(self, reason: str, message: str, *, is_invalid: bool = False) -> None:
        self.refusal = Refusal(Why(reason, message), is_invalid)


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


async def ensure(client: Client, job: Job, wanted: Companion) -> Object:
    try:
        return await client.call("POST", wanted.collection, wanted.body)
    except ApiError as error:
        # Admission has its say before the API server notices that the object exists.
        if error.code not in (400, 403, 409, 422) or not (live := await client.get(wanted.path)):
            raise
    if not names.is_owned(live, job):
        what = f"{wanted.body['kind']} {wanted.body['metadata']['name']}"
        raise Refused("NameTaken", f"{what} exists and is not this job's: delete it")
    return live


async def remove(client: Client, job: Job, path: str) -> None:
    if (live := await client.get(path)) and names.is_owned(live, job):
        await client.delete(path, live["metadata"]["uid"])


def config_map(job: Job) -> Companion:
    data = {key: job.spec.files[path] for path, key in volumes.file_keys(job).items()}
    if job.spec.has_agent:
        data["job.json"] = Assignment.of(job, durable=job.storage is not None).to_json()
    if job.spec.needs_setup:
        data["setup.json"] = Setup.of(job.spec).to_json()
    return companion(job, "v1", "ConfigMap", "configmaps", data=data, immutable=True)


async def ensure_secret(client: Client, job: Job, *, has_pods: bool) -> None:
    """The operator may create Secrets and not read them, so an answer is all that it learns."""
    data = {SECRET_VARIABLE: secrets.token_hex()}
    wanted = companion(job, "v1", "Secret", "secrets", stringData=data, immutable=True)
    try:
        await client.call("POST", wanted.collection, wanted.body)
    except ApiError as error:
        # A full quota answers before the API server notices that the Secret exists.
        if error.code != 409 and not (error.code == 403 and has_pods):
            raise


def secret_variable(job: Job) -> Object:
    source = {"name": names.name_for(job), "key": SECRET_VARIABLE}
    return {"name": SECRET_VARIABLE, "valueFrom": {"secretKeyRef": source}}


def network_policy(job: Job, settings: Settings) -> Companion:
    """gloo and NCCL pick their own ports, so the job's pods may use any."""
    operator = {
        "namespaceSelector": {
            "matchLabels": {"kubernetes.io/metadata.name": settings.lease_namespace}
        },
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "lockstep"}},
    }
    metrics = {"from": [operator, *settings.metrics_from], "ports": [{"port": METRICS_PORT}]}
    own_pods = {"matchLabels": {JOB_UID_LABEL: job.uid}}
    spec = {
        "podSelector": own_pods,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own_pods}]}, metrics],
    }
    return companion(job, "networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", spec=spec)


def further_ports(job: Job, trainer: Object) -> list[int]:
    """A Service forwards only the ports that it lists, and one too many does no harm."""
    settings = (f"{one.get('name')}={one.get('value')}" for one in trainer.get("env") or ())
    words = [settings_of(job.spec), *map(str, trainer.get("args") or ())]
    text = "\n".join([" ".join(words), *settings, *job.spec.files.values()])
    declared = [one.get("containerPort") for one in trainer.get("ports") or ()]
    mentioned = list(dict.fromkeys(map(int, _PORT.findall(text))))[:_MAX_MENTIONED_PORTS]
    found = dict.fromkeys([*declared, *_USUAL_PORTS, *mentioned])
    valid = [port for port in found if isinstance(port, int) and 0 < port < 2**16]
    return [port for port in valid if port not in (MASTER_PORT, METRICS_PORT)]


def service_path(job: Job, incarnation: int) -> str:
    return path_of("v1", "services", job.namespace, names.service_name(job, incarnation))


def service(job: Job, incarnation: int, trainer: Object) -> Companion:
    """An address instead of a name, which DNS would cache; and a new one for each attempt."""
    selector = {
        JOB_UID_LABEL: job.uid,
        WORKER_LABEL: "0",
        names.INCARNATION_LABEL: str(incarnation),
    }
    further = ({"name": f"tcp-{port}", "port": port} for port in further_ports(job, trainer))
    spec = {
        "selector": selector,
        "ports": [{"name": "rendezvous", "port": MASTER_PORT}, *further],
        "publishNotReadyAddresses": True,
    }
    return companion(
        job, "v1", "Service", "services", names.service_name(job, incarnation), spec=spec
    )
