"""Builds a worker's pod."""

import contextlib
from dataclasses import replace
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from lockstep_api import CONTAINER, JOB_UID_LABEL, MASTER_PORT, METRICS_PORT, WORKER_LABEL
from lockstep_api.job import Job
from lockstep_api.report import READY_PATH, ReporterSettings
from lockstep_operator.kube import agents, names, setup, volumes
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.environment import grace_seconds, rendezvous_variables
from lockstep_operator.policy.model import Create

IDENTITY = ("securityContext", "imagePullSecrets", "tolerations", "serviceAccountName")
_USER = 65532  # as in the Dockerfile
# Kubernetes' own 300 s would leave the other workers waiting that long for a dead node.
_LOST_NODE_SECONDS = 30
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class BadTemplate(Exception):
    pass


def build_pod(job: Job, create: Create, settings: Settings, master: str = "localhost") -> Object:
    metadata = names.metadata(job, names.name_for(job, create.index, create.incarnation))
    metadata["labels"][WORKER_LABEL] = str(create.index)
    metadata["labels"][names.INCARNATION_LABEL] = str(create.incarnation)
    annotations = {"kubectl.kubernetes.io/default-container": CONTAINER}
    ours = {
        "metadata": {"annotations": annotations | (names.SCRAPE if job.spec.has_agent else {})},
        "spec": merge(_pod_spec(job, create, settings, master), settings.worker_defaults),
    }
    # What the operator relies on, whatever the template says.
    fixed = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    pod: Object = merge(
        merge(ours, job.spec.template or {}), fixed | {"spec": {"restartPolicy": "Never"}}
    )
    try:
        _set_threads(trainer_of(pod), job.spec.processes)
        _yield_to_privileges(trainer_of(pod))
        is_replaced = trainer_of(pod).get("command") != agents.command_of(job.spec)
        if job.spec.needs_setup:
            setup.add_to(pod, trainer_of(pod), job)
    except (LookupError, TypeError, AttributeError, StopIteration):
        raise BadTemplate(
            "spec.template must be a pod template, such as"
            " {spec: {containers: [{name: trainer, ...}]}}"
        ) from None
    if is_replaced and job.spec.restart_strategy == "InPlace":
        raise BadTemplate(
            "with restartStrategy: InPlace, spec.template cannot set the trainer's command:"
            " put it in spec.command"
        )
    return pod


def upload_pod_spec(job: Job, settings: Settings) -> Object | None:
    """What a pod needs to run where the workers can, and to write as their user."""
    if not job.awaits_upload:
        return None
    try:
        pod = build_pod(job, Create(0, 0), settings)
    except BadTemplate:  # the job says so once it starts
        pod = build_pod(
            replace(job, spec=job.spec.model_copy(update={"template": None})),
            Create(0, 0),
            settings,
        )
    # The agent's image is far smaller than the default one, and has the same user.
    image = trainer_of(pod)["image"] or job.spec.image or settings.agent_image
    container = {
        "name": CONTAINER,
        "image": image,
        "securityContext": trainer_of(pod).get("securityContext", {}),
    }
    shared = {key: pod["spec"][key] for key in (*IDENTITY, "nodeSelector") if key in pod["spec"]}
    return shared | {"containers": [container]}


def trainer_of(pod: Object) -> Object:
    containers: list[Object] = pod["spec"]["containers"]
    return next(one for one in containers if one["name"] == CONTAINER)


def requests_of(container: Object) -> dict[str, Decimal]:
    resources, amounts = container.get("resources") or {}, {}
    for name, amount in (
        (resources.get("limits") or {}) | (resources.get("requests") or {})
    ).items():
        # The API server has the better message. Arithmetic on 1e99999999 would take hours.
        with contextlib.suppress(ValueError, ArithmeticError):
            value = parse_quantity(str(amount))
            if value.is_finite() and abs(value.adjusted()) < 30:
                amounts[name] = value
    return amounts


def _yield_to_privileges(container: Object) -> None:
    """As RDMA setups ask for. The API server refuses them together with our default."""
    context = container.get("securityContext") or {}
    added = (context.get("capabilities") or {}).get("add") or ()
    if context.get("privileged") or "CAP_SYS_ADMIN" in added:
        container["securityContext"] = merge(context, {"allowPrivilegeEscalation": None})


def _set_threads(container: Object, processes: int) -> None:
    """Left alone, torch starts a thread for each core of the host."""
    env = container.get("env") or []
    if all(variable.get("name") != "OMP_NUM_THREADS" for variable in env):
        limits = {"resources": {"limits": (container.get("resources") or {}).get("limits")}}
        cpus = (requests_of(container) | requests_of(limits)).get("cpu", Decimal(1))
        threads = max(1, int(cpus) // processes)
        container["env"] = [{"name": "OMP_NUM_THREADS", "value": str(threads)}, *env]


def _pod_spec(job: Job, create: Create, settings: Settings, master: str) -> Object:
    spec, mounted = job.spec, volumes.Volumes(job)
    container: Object = _container(job, settings) | {
        "env": _environment(job, create, master),
        "volumeMounts": mounted.mounts,
    }
    pod: Object = {
        "containers": [container],
        "volumes": mounted.volumes,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace_seconds(spec),
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        **_placement(job, create, settings),
    }
    # Most images of other people run as root, and would not start under these.
    if spec.image is None:
        pod["securityContext"]["runAsNonRoot"] = True
        container["securityContext"]["capabilities"] = {"drop": ["ALL"]}
        if spec.storage and spec.storage.claim_name:
            pod["securityContext"] |= {"fsGroup": _USER, "fsGroupChangePolicy": "OnRootMismatch"}
    if spec.copies_agent:
        image = job.status.bookkeeping.agent_image or settings.agent_image
        pod["initContainers"] = [agents.init_container(image, container)]
    if not spec.has_agent:
        # As process 1, a script without a handler would ignore SIGTERM.
        pod["shareProcessNamespace"] = True
    return pod


def _placement(job: Job, create: Create, settings: Settings) -> Object:
    briefly = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
    taints = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    placement: Object = {"tolerations": [{"key": key, **briefly} for key in taints]}
    if job.spec.gpus_per_worker:
        gpu = job.spec.gpu_resource or settings.gpu_resource
        placement["tolerations"].append({"key": gpu, "operator": "Exists", "effect": "NoSchedule"})
    elif job.spec.has_agent and not create.avoid_node:
        # Spread out, the state survives a node. GPUs are left to the cluster's own packing.
        placement["topologySpreadConstraints"] = [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": {JOB_UID_LABEL: job.uid}},
            }
        ]
    if create.index >= job.spec.workers:
        # On a worker's node, a spare would be lost with the worker that it is to replace.
        ours = {"labelSelector": {"matchLabels": {JOB_UID_LABEL: job.uid}}}
        apart = {"weight": 50, "podAffinityTerm": ours | {"topologyKey": "kubernetes.io/hostname"}}
        placement["affinity"] = {"podAntiAffinity": {_PREFERRED: [apart]}}
    if create.avoid_node:
        other = {"key": "metadata.name", "operator": "NotIn", "values": [create.avoid_node]}
        wishes = [{"weight": 100, "preference": {"matchFields": [other]}}]
        placement.setdefault("affinity", {})["nodeAffinity"] = {_PREFERRED: wishes}
    return placement


def _container(job: Job, settings: Settings) -> Object:
    spec = job.spec
    resources = spec.resources.to_wire() if spec.resources else {}
    if spec.gpus_per_worker:
        gpus = {spec.gpu_resource or settings.gpu_resource: spec.gpus_per_worker}
        resources = merge(resources, {"requests": gpus, "limits": gpus})
    container: Object = {
        "name": CONTAINER,
        "image": job.status.image,
        "command": agents.command_of(spec),
        "resources": resources,
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        "securityContext": {"allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if spec.files or spec.code:
        container["workingDir"] = volumes.WORK_DIR
    if spec.has_agent:
        # "Started" is how the operator hears that a worker is warm. It has no time limit.
        ready = {"path": READY_PATH, "port": METRICS_PORT}
        container["startupProbe"] = {
            "httpGet": ready,
            "periodSeconds": 1,
            "failureThreshold": 10**6,
        }
    return container


def _environment(job: Job, create: Create, master: str) -> list[Object]:
    spec, run_dir = job.spec, volumes.RUN_DIR
    if spec.storage and spec.storage.url:
        run_dir = str(job.status.run_folder).replace("$", "$$")
    variables = rendezvous_variables(
        spec,
        index=create.index,
        incarnation=create.incarnation,
        master=(master, MASTER_PORT),
        run_dir=run_dir,
    )
    if spec.train:
        variables["USER"] = "lockstep"  # torch looks the user up, and fails on an unknown uid
    elif not spec.has_agent:
        worker = create.index, create.incarnation
        socket = f"/dev/shm/{names.name_for(job, *worker)}"
        variables |= ReporterSettings(
            name=job.name, namespace=job.namespace, uid=job.uid, worker=worker, socket=socket
        ).as_variables()
    if spec.command and spec.files and not spec.needs_setup:
        variables["PYTHONPATH"] = volumes.WORK_DIR
    theirs = [variable.to_wire() for variable in spec.env]
    taken = {variable.name for variable in spec.env}
    ours: list[Object] = [{"name": n, "value": v} for n, v in variables.items()]
    if spec.has_agent:
        ours.append(
            {"name": "LOCKSTEP_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        )
    return [variable for variable in ours if variable["name"] not in taken] + theirs
