"""Kubeflow's PyTorchJob (v1) and TrainJob (v2)."""

import re
from collections.abc import Iterator

from lockstep_client.conversion import references
from lockstep_client.conversion.common import LAUNCHER, Conversion, Object, differences, part
from lockstep_client.conversion.queues import take_scheduling
from lockstep_client.conversion.shapes import Unfit
from lockstep_operator.kube.merge import merge

_OWN_ARITHMETIC = re.compile(r"\$[({]?(RANK|WORLD_SIZE)\b")
# Words are joined with NUL, so that an option's value may be the next word.
_RANK_AS_NODE = re.compile(r"(--(?:node[-_]|machine_)rank[=\s\0]+[\"']?\$[({]?)RANK\b")
_NEEDS_C10D = re.compile(r"--nnodes[=\s]+\S*:|PET_RDZV_")
_NODE = "node"  # the name of a TrainJob's training pods, and of their container


def pytorch_job(job: Conversion) -> None:
    replicas, policy = part(job.rest, "pytorchReplicaSpecs"), part(job.rest, "runPolicy")
    roles = {role: replicas.pop(role) for role in ("Master", "Worker") if replicas.get(role)}
    roles = {role: one for role, one in roles.items() if one.get("replicas") != 0}
    if not roles:
        raise Unfit("spec.pytorchReplicaSpecs needs a Master or a Worker")
    # The master is rank 0, and worker i is rank i + 1.
    job.spec["workers"] = sum(int(one.get("replicas") or 1) for one in roles.values())
    *master, template = (one["template"] for one in roles.values())
    for path in differences(master[0], template, "template") if master else ():
        job.drop(f"the Master's own {path}; all get the Worker's")
    job.take(policy, "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend")
    _take_restarts(job, {one.get("restartPolicy") for one in roles.values()})
    job.take_pod(template, "pytorch")
    if ports := [p for p in job.main.pop("ports", []) if p.get("name") != "pytorchjob-port"]:
        job.main["ports"] = ports
    take_scheduling(job, part(policy, "schedulingPolicy"))

    name, first = re.escape(job.name), next(iter(roles)).lower()
    references.rewrite_hosts(job, f"{name}-{first}-0", rf"{name}-(master|worker)-\d+")
    references.rewrite_labels(job, set() if master else {"training.kubeflow.org/replica-index"})
    references.check_other_containers(job)
    elastic = part(job.rest, "elasticPolicy")
    processes = elastic.pop("nProcPerNode", None)
    _take_processes(job, job.rest.pop("nprocPerNode", None) or processes)
    _take_rendezvous(job, elastic)


def _take_restarts(job: Conversion, policies: set[str | None]) -> None:
    if policies == {"Never"}:
        job.spec["backoffLimit"] = 0
    elif policies & {"ExitCode", "Always"}:
        job.drop("restartPolicy; see backoffLimit, fatalExitCodes")
    elif "backoffLimit" not in job.spec:
        job.note("Kubeflow would retry for ever; backoffLimit is 3 unless you set it")


def _take_rendezvous(job: Conversion, elastic: Object) -> None:
    """Kubeflow passes these to torchrun as variables. Lockstep gives c10d its endpoint."""
    backend = elastic.pop("rdzvBackend", None)
    if not backend and elastic and _NEEDS_C10D.search(f"{job.command} {job.variables}"):
        backend = "c10d"  # Kubeflow's default. At a fixed size, torchrun's own does as well.
    host, port = elastic.pop("rdzvHost", None), elastic.pop("rdzvPort", None)
    if host and not (job.name and re.match(rf"{re.escape(job.name)}-(master|worker)-", host)):
        backend = backend or "c10d"
        job.set_variable("PET_RDZV_ENDPOINT", f"{host}:{port or 23456}")
    elif backend not in (None, "c10d"):
        job.set_variable("PET_RDZV_ENDPOINT", f"$(MASTER_ADDR):{port or 23456}")
    settings = ",".join(
        f"{one['key']}={one['value']}" for one in elastic.pop("rdzvConf", None) or ()
    )
    job.set_variable("PET_RDZV_BACKEND", backend)
    job.set_variable("PET_RDZV_ID", elastic.pop("rdzvId", None))
    job.set_variable("PET_RDZV_CONF", settings or None)
    job.set_variable("PET_MAX_RESTARTS", elastic.pop("maxRestarts", None))
    if backend == "c10d" and "PET_RDZV_ENDPOINT" not in job.variables:
        job.note("the rendezvous endpoint is worker 0")
    for bound in ("minReplicas", "maxReplicas"):
        if elastic.get(bound) == job.spec["workers"]:
            del elastic[bound]
    if elastic.keys() & {"minReplicas", "maxReplicas"}:
        job.note(
            f"the job trains on exactly {job.spec['workers']} pods; kubectl scale changes that"
        )


def train_job(job: Conversion) -> None:
    trainer, runtime = part(job.rest, "trainer"), job.rest.pop("runtimeRef", None) or {}
    job.drop(f"whatever the runtime {runtime.get('name')} adds")
    if not (trainer.get("image") or trainer.get("command")):
        raise Unfit("spec.trainer leaves its program to the runtime: copy its command here")
    if "numNodes" not in trainer:
        job.note("numNodes is the runtime's, so workers is 1: check it")
    job.spec["workers"] = trainer.pop("numNodes", None) or 1
    job.take(job.rest, "suspend", "activeDeadlineSeconds")
    main: Object = {
        key: trainer.pop(key) for key in ("image", "command", "args", "env") if key in trainer
    }
    main |= {"name": _NODE, "resources": trainer.pop("resourcesPerNode", None) or {}}
    template: Object = {"spec": {"containers": [main]}}
    for override in _overrides(job):
        template = merge(template, override)
    for kind in ("labels", "annotations"):  # these are the JobSet's
        part(job.metadata, kind).update(job.rest.pop(kind, None) or {})
    job.take_pod(template, _NODE)
    take_scheduling(job, {})
    pods = f"{re.escape(job.name)}-{_NODE}-0"
    references.rewrite_hosts(job, f"{pods}-0", rf"{pods}-\d+")
    references.rewrite_labels(job, {references.INDEX_LABEL})
    if "JOB_COMPLETION_INDEX" in f"{job.command} {job.variables}":
        references.keep_completion_index(job)
    processes = trainer.pop("numProcPerNode", None)
    has_gpus = job.spec.get("gpusPerWorker") or job.main.get("resources")
    if (processes == "cpu" or (processes in (None, "auto") and not has_gpus)) and LAUNCHER.search(
        job.command
    ):
        processes = _whole_cpus(job) or processes
    _take_processes(job, processes)


def _overrides(job: Conversion) -> Iterator[Object]:
    """Each release of the TrainJob has another field for them."""
    for field in ("podSpecOverrides", "podTemplateOverrides"):
        for override in job.rest.pop(field, None) or ():
            targets = {one["name"] for one in override.pop("targetJobs", None) or ()}
            if targets - {_NODE}:
                job.drop(f"spec.{field} for {', '.join(sorted(targets - {_NODE}))}")
            if _NODE in targets:
                yield override if field == "podTemplateOverrides" else {"spec": override}
    for number, patch in enumerate(job.rest.pop("runtimePatches", None) or ()):
        job_set = part(patch, "trainingRuntimeSpec", "template")
        for one in part(job_set, "spec").get("replicatedJobs") or ():
            if one["name"] == _NODE:
                yield part(one, "template", "spec", "template")
            else:
                job.drop(f"spec.runtimePatches.{number} for {one['name']}")
        for kind in ("labels", "annotations"):
            part(job.metadata, kind).update(part(job_set, "metadata", kind))


def _whole_cpus(job: Conversion) -> int | None:
    """Without GPUs, a TrainJob starts a process for each CPU that it asks for."""
    resources = job.spec.get("resources", {})
    cpus = str((resources.get("limits", {}) | resources.get("requests", {})).get("cpu", ""))
    whole = re.fullmatch(r"(\d+)(\.\d+)?|(\d+)\d{3}m", cpus)
    return max(int(whole[1] or whole[3]), 1) if whole else None


def _take_processes(job: Conversion, processes: object) -> None:
    gpus, count = job.spec.get("gpusPerWorker", 0), str(processes)
    several = int(count) > 1 if count.isdecimal() else count in ("auto", "gpu") and gpus > 1
    if several:
        _use_node_rank(job)
    # A command that passes RANK on as the node's rank needs it set, as with one process.
    uses_rank = _OWN_ARITHMETIC.search(f"{job.command} {job.variables}")
    launches = LAUNCHER.search(job.command) and not uses_rank
    if count.isdecimal():
        job.spec["processesPerWorker"] = int(count)
    elif processes == "cpu" or (processes and not gpus):
        job.drop(f"{processes} processes in each pod; set processesPerWorker")
    elif processes:
        job.note(f"{processes} processes are one for each GPU, as is Lockstep's default")
    elif gpus > 1 and not launches:
        job.spec["processesPerWorker"] = 1
        job.note("RANK counts pods; under a bare torchrun, remove processesPerWorker")
    if several and not launches:
        job.note("RANK is unset with several processes, as is WORLD_SIZE; use a bare torchrun")


def _use_node_rank(job: Conversion) -> None:
    """Kubeflow's RANK is the pod's index even with several processes."""
    line, found = _RANK_AS_NODE.subn(r"\1NODE_RANK", "\0".join(job.spec["command"]))
    if found:
        job.spec["command"] = line.split("\0")
        job.note("the command now takes the pod's index from NODE_RANK")
