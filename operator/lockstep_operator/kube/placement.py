"""Where a worker's pod may go, and what keeps it there."""

from lockstep_api import JOB_LABEL, JOB_UID_LABEL, WORKER_LABEL
from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.model import Create

# Against consolidation only. A PodDisruptionBudget would also block `kubectl drain`.
STAY_ANNOTATIONS = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# Kubernetes' own 300 s would leave the other workers waiting that long for a dead node.
_LOST_NODE_SECONDS = 30
_LOST_NODE = "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_HOSTNAME = "kubernetes.io/hostname"
_SPREAD = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
_MAX_LABEL_LENGTH = 63


def placement(job: Job, create: Create, settings: Settings) -> Object:
    seconds = max(_LOST_NODE_SECONDS, job.spec.heartbeat_timeout_seconds)
    briefly = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}
    fields: Object = {"tolerations": [{"key": key, **briefly} for key in _LOST_NODE]}
    ours = _workers_of(job)
    if job.spec.gpus_per_worker:
        gpu = job.spec.gpu_resource or settings.gpu_resource
        fields["tolerations"].append({"key": gpu, "operator": "Exists", "effect": "NoSchedule"})
    elif job.spec.has_agent and not create.avoid_node:
        # Spread out, the state survives a node. GPUs are left to the cluster's own packing.
        fields["topologySpreadConstraints"] = [ours | _SPREAD]
    if create.index >= job.spec.workers:
        # On a worker's node, a spare would be lost with the worker that it is to replace.
        apart = {"weight": 50, "podAffinityTerm": ours}
        fields["affinity"] = {"podAntiAffinity": {_PREFERRED: [apart]}}
    if create.avoid_node:
        fields.setdefault("affinity", {})["nodeAffinity"] = {_PREFERRED: _avoid(create.avoid_node)}
    return fields


def results_placement(job: Job, create: Create) -> Object:
    """Away from worker 0, which writes most files, so that one node's loss leaves a copy.

    It waits for a lost node for good: once the workers are gone, nothing could replace its files.
    """
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoExecute"} for key in _LOST_NODE]
    if create.avoid_node:  # alone, since the scheduler would weigh the two wishes alike
        affinity = {"nodeAffinity": {_PREFERRED: _avoid(create.avoid_node)}}
        return {"affinity": affinity, "tolerations": tolerations}
    # An anti-affinity would work both ways, and push worker 0's replacement onto a dead node.
    apart = _workers_of(job, {WORKER_LABEL: "0"}) | _SPREAD
    return {"topologySpreadConstraints": [apart], "tolerations": tolerations}


def _workers_of(job: Job, labels: dict[str, str] | None = None) -> Object:
    """A results pod lacks the job's name among its labels."""
    wanted = {JOB_UID_LABEL: job.uid, **(labels or {})}
    if not job.keeps_admitted_shape:
        wanted[JOB_LABEL] = job.name
    return {"labelSelector": {"matchLabels": wanted}, "topologyKey": _HOSTNAME}


def _avoid(node: str) -> list[Object]:
    """Karpenter reads only labels, but a node's hostname label need not be its name."""
    other = {"operator": "NotIn", "values": [node]}
    by_label = {"weight": 100, "preference": {"matchExpressions": [{"key": _HOSTNAME, **other}]}}
    by_name = {"weight": 99, "preference": {"matchFields": [{"key": "metadata.name", **other}]}}
    return [by_label, by_name] if len(node) <= _MAX_LABEL_LENGTH else [by_name]
