"""Builds the pod that keeps the files of a job with no storage, with its Service and its claim."""

from kubernetes.utils.quantity import parse_quantity

from lockstep_api import CONTAINER, JOB_LABEL, JOB_UID_LABEL, RESULTS_PORT
from lockstep_api.job import Job
from lockstep_operator.kube import companions, names, volumes
from lockstep_operator.kube.client import ApiError, Client, Object
from lockstep_operator.kube.companions import Companion, companion
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.placement import STAY_ANNOTATIONS, results_placement
from lockstep_operator.kube.pods import OUTSIDE_THE_MESH
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.model import Create

_ROLE = {"app.kubernetes.io/component": "lockstep-results"}
_USABLE_SHARE = 0.95  # a file system takes some of a claim for itself
_RESOURCES = {
    "requests": {"cpu": "10m", "memory": "64Mi"},
    "limits": {"cpu": "1", "memory": "256Mi"},
}


def service(job: Job) -> Companion:
    """Its address stays when the pod is replaced."""
    spec = {
        "selector": {JOB_UID_LABEL: job.uid, **_ROLE},
        "ports": [{"name": "tcp-results", "port": RESULTS_PORT}],
    }
    return companion(job, "v1", "Service", "services", names.results_name(job), spec=spec)


async def ensure_claim(client: Client, job: Job, settings: Settings) -> bool:
    """False if the cluster has no class to provide one from, or refuses it."""
    spec: Object = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": settings.results_size}},
    }
    if settings.results_storage_class:
        spec["storageClassName"] = settings.results_storage_class
    kind, name = "PersistentVolumeClaim", names.results_name(job)
    claim = companion(job, "v1", kind, "persistentvolumeclaims", name, spec=spec)
    if await client.get(claim.path):
        return True
    try:
        # Admission fills in the default class, which the operator then need not be able to list.
        tried = await client.call("POST", claim.collection, claim.body, {"dryRun": "All"})
        if has_class := bool(tried["spec"].get("storageClassName")):
            await companions.ensure(client, job, claim)
    except ApiError as error:
        if error.code not in (400, 403, 422):
            raise
        return False
    return has_class


def build(job: Job, create: Create, settings: Settings, *, has_claim: bool) -> Companion:
    metadata = names.metadata(job, names.name_for(job, "results", create.incarnation))
    del metadata["labels"][JOB_LABEL]  # by which users and monitors select the workers
    metadata["labels"] |= {names.RESULTS_LABEL: str(create.incarnation)} | _ROLE | OUTSIDE_THE_MESH
    security: Object = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    source: Object = {"emptyDir": {}}
    if has_claim:
        source = {"persistentVolumeClaim": {"claimName": names.results_name(job)}}
        if settings.fs_group:
            security |= {"fsGroup": settings.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
    else:
        metadata["annotations"] = STAY_ANNOTATIONS
    spec = {
        "containers": [_container(job, settings)],
        "volumes": [{"name": "run", **source}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": security,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        **results_placement(job, create),
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    return Companion("pods", pod | {"spec": merge(spec, settings.results_defaults)})


def _container(job: Job, settings: Settings) -> Object:
    limit = int(int(parse_quantity(settings.results_size)) * _USABLE_SHARE)
    server = "python", "-m", "lockstep.results.server"
    return {
        "name": CONTAINER,
        "image": job.status.bookkeeping.agent_image or settings.agent_image,
        "command": [*server, f"--folder={volumes.RUN_DIR}", f"--limit={limit}"],
        "env": [companions.secret_variable(job)],
        "resources": _RESOURCES,
        "volumeMounts": [
            {"name": "run", "mountPath": volumes.RUN_DIR, "subPath": volumes.RESULTS_PATH}
        ],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
