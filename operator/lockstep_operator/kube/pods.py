"""Builds a worker's pod."""

import contextlib
from dataclasses import replace
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from lockstep_api import (
    CONTAINER,
    MASTER_PORT,
    METRICS_PORT,
    POD_IP_VARIABLE,
    RESULTS_PORT,
    SPILL_VARIABLE,
    WORKER_LABEL,
    logs,
    results,
)
from lockstep_api.job import Job
from lockstep_api.report import (
    POD_TERMINATION_BYTES,
    READY_PATH,
    TERMINATION_BYTES_VARIABLE,
    TERMINATION_MESSAGE_BYTES,
    ReporterSettings,
)
from lockstep_operator.kube import agents, companions, names, setup, volumes
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.placement import STAY_ANNOTATIONS, forbid_nodes, placement
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.environment import grace_seconds, rendezvous_variables
from lockstep_operator.policy.model import Create

IDENTITY = ("securityContext", "imagePullSecrets", "tolerations", "serviceAccountName")
_ISTIO_INJECT = "sidecar.istio.io/inject"
OUTSIDE_THE_MESH = {_ISTIO_INJECT: "false", "istio.io/dataplane-mode": "none"}
_INJECTED_CONTAINERS = 2  # that a webhook may add, unknown to us


class BadTemplate(Exception):
    pass


def build_pod(
    job: Job, create: Create, settings: Settings, master: str = "localhost", results_host: str = ""
) -> Object:
    metadata = names.metadata(job, names.name_for(job, create.index, create.incarnation))
    metadata["labels"][WORKER_LABEL] = str(create.index)
    metadata["labels"][names.INCARNATION_LABEL] = str(create.incarnation)
    annotations = {"kubectl.kubernetes.io/default-container": CONTAINER} | STAY_ANNOTATIONS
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
        _leave_the_mesh(pod["metadata"])
        if pod["spec"].get("hostNetwork"):  # which would otherwise resolve no Service
            pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        if create.forbidden_nodes:
            forbid_nodes(pod["spec"], create.forbidden_nodes)
        _set_requests(pod, job, settings)
        _set_threads(trainer_of(pod), job.spec.processes)
        _set_termination_bytes(pod, job)
        _yield_to_privileges(trainer_of(pod))
        is_replaced = trainer_of(pod).get("command") != agents.command_of(job)
        if job.spec.copies_agent:
            agents.size_init_container(pod["spec"], trainer_of(pod), job)
        if job.spec.needs_setup:
            setup.add_to(pod, trainer_of(pod), job)
        if job.status.bookkeeping.has_secret and not job.spec.runs_entrypoint:
            _set_secret_and_results(pod, job, create, results_host)
        agents.add_starter(trainer_of(pod), job)
        volumes.protect_read_only_claims(pod["spec"], job)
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


def _leave_the_mesh(metadata: Object) -> None:
    """Istio's proxy would carry the traffic between ranks. Its label beats its older annotation."""
    if _ISTIO_INJECT not in (metadata.get("annotations") or {}):
        metadata["labels"] = OUTSIDE_THE_MESH | metadata["labels"]


def _set_requests(pod: Object, job: Job, settings: Settings) -> None:
    """Without any, a pod is the first to be evicted. Kueue refuses what no quota covers."""
    trainer = trainer_of(pod)
    resources = trainer.get("resources") or {}
    named = {*(resources.get("requests") or ()), *(resources.get("limits") or ())}
    if not (named & {"cpu", "memory"} or pod["spec"].get("resources") or job.spec.uses_kueue):
        trainer["resources"] = merge({"requests": settings.default_requests}, resources)


def _set_termination_bytes(pod: Object, job: Job) -> None:
    own = len(pod["spec"]["containers"]) + len(pod["spec"].get("initContainers") or ())
    share = POD_TERMINATION_BYTES // (own + job.spec.needs_setup + _INJECTED_CONTAINERS)
    if share < TERMINATION_MESSAGE_BYTES:
        trainer = trainer_of(pod)
        trainer["env"] = [
            {"name": TERMINATION_BYTES_VARIABLE, "value": str(share)},
            *trainer["env"],
        ]


def _set_secret_and_results(pod: Object, job: Job, create: Create, results_host: str) -> None:
    trainer = trainer_of(pod)
    variables = [companions.secret_variable(job)]
    has_results_pod = job.status.bookkeeping.results is not None
    if has_results_pod or (job.storage and job.spec.command):
        settings = results.ResultsSettings(
            job_uid=job.uid,
            address=(results_host, RESULTS_PORT) if has_results_pod else None,
            volumes=volumes.lasting_mounts(pod["spec"], trainer),
        )
        is_named = bool(job.spec.storage and job.spec.storage.path)
        if job.spec.has_agent:
            settings = settings._replace(may_hold_files=is_named)
        else:
            settings = settings._replace(
                may_hold_files=bool(create.incarnation and job.status.run_folder),
                # Several such jobs may share a folder that they name.
                workdir=f"{results.WORKDIR}-{job.uid[:8]}" if is_named else results.WORKDIR,
            )
        variables.append({"name": results.VARIABLE, "value": settings.to_json().replace("$", "$$")})
    if has_results_pod or job.storage:
        variables.append({"name": logs.VARIABLE, "value": logs.job_tag(job.uid)})
    trainer["env"] = [*variables, *trainer["env"]]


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
        **placement(job, create, settings),
    }
    # Most images of other people run as root, and would not start under these.
    if spec.image is None:
        pod["securityContext"]["runAsNonRoot"] = True
        container["securityContext"]["capabilities"] = {"drop": ["ALL"]}
        if job.storage and job.storage.claim_name and (group := settings.fs_group):
            pod["securityContext"] |= {"fsGroup": group, "fsGroupChangePolicy": "OnRootMismatch"}
    if spec.copies_agent:
        image = job.status.bookkeeping.agent_image or settings.agent_image
        pod["initContainers"] = [agents.init_container(job, image)]
    if not spec.has_agent:
        # As process 1, a script without a handler would ignore SIGTERM.
        pod["shareProcessNamespace"] = True
    return pod


def _container(job: Job, settings: Settings) -> Object:
    spec = job.spec
    resources = spec.resources.to_wire() if spec.resources else {}
    if spec.gpus_per_worker:
        gpus = {spec.gpu_resource or settings.gpu_resource: spec.gpus_per_worker}
        resources = merge(resources, {"requests": gpus, "limits": gpus})
    container: Object = {
        "name": CONTAINER,
        "image": job.status.image,
        "command": agents.command_of(job),
        "resources": resources,
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        "securityContext": {"allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if (default := job.status.bookkeeping.default_storage) and default.secret_name:
        container["envFrom"] = [{"secretRef": {"name": default.secret_name}}]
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
    if job.storage and job.storage.url:
        run_dir = str(job.status.run_folder).replace("$", "$$")
    if not spec.has_agent and create.index == 0:
        master = f"$({POD_IP_VARIABLE})"  # c10d's host is whoever finds its own address there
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
    if spec.command:
        # Under c10d, torchrun would give the other pods a host name that they cannot resolve.
        variables["PET_LOCAL_ADDR"] = f"$({POD_IP_VARIABLE})"
    if spec.files and spec.runs_entrypoint:  # nothing of ours runs that could add to the image's
        variables["PYTHONPATH"] = volumes.WORK_DIR
    theirs = [variable.to_wire() for variable in spec.env]
    taken = {variable.name for variable in spec.env}
    ours: list[Object] = [{"name": n, "value": v} for n, v in variables.items()]
    ours.insert(0, _from_field(POD_IP_VARIABLE, "status.podIP"))
    if spec.has_agent:
        ours.append({"name": SPILL_VARIABLE, "value": volumes.SPILL_DIR})
        ours.append(_from_field("LOCKSTEP_NODE", "spec.nodeName"))
    return [variable for variable in ours if variable["name"] not in taken] + theirs


def _from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
