"""Where a worker's pod may go, and what keeps it there."""

from collections.abc import Sequence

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
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_HOSTNAME = "kubernetes.io/hostname"
_SPREAD = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
# A larger skew weighs less, so that an empty node does not win although it is suspect.
_MILD_SPREAD = _SPREAD | {"maxSkew": 4}
_MAX_LABEL_LENGTH = 63


def placement(job: Job, create: Create, settings: Settings) -> Object:
    seconds = max(_LOST_NODE_SECONDS, job.spec.heartbeat_timeout_seconds)
    briefly = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}
    fields: Object = {"tolerations": [{"key": key, **briefly} for key in _LOST_NODE]}
    ours = _workers_of(job)
    # Kueue would take a pod with another affinity for a role that it has not admitted.
    unwanted = (
        [] if job.spec.uses_kueue else [*filter(None, [create.avoid_node]), *create.suspect_nodes]
    )
    if job.spec.gpus_per_worker:
        gpu = job.spec.gpu_resource or settings.gpu_resource
        fields["tolerations"].append({"key": gpu, "operator": "Exists", "effect": "NoSchedule"})
    elif job.spec.has_agent and not create.avoid_node:
        # Spread out, the state survives a node. GPUs are left to the cluster's own packing.
        fields["topologySpreadConstraints"] = [ours | (_MILD_SPREAD if unwanted else _SPREAD)]
    if create.index >= job.spec.workers:
        # On a worker's node, a spare would be lost with the worker that it is to replace.
        apart = {"weight": 50, "podAffinityTerm": ours}
        fields["affinity"] = {"podAntiAffinity": {_PREFERRED: [apart]}}
    if unwanted:
        fields.setdefault("affinity", {})["nodeAffinity"] = {_PREFERRED: _avoid(unwanted)}
    return fields


def forbid_nodes(pod_spec: Object, nodes: Sequence[str]) -> None:
    """Call it after the template has been merged, since a node needs to match only one term."""
    affinity = pod_spec.get("affinity") or {}
    for_nodes = affinity.get("nodeAffinity") or {}
    terms = (for_nodes.get(_REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    others = [
        term | {"matchFields": [*(term.get("matchFields") or ()), *_by_name(nodes)]}
        for term in terms
    ]
    required = {_REQUIRED: {"nodeSelectorTerms": others}}
    pod_spec["affinity"] = affinity | {"nodeAffinity": for_nodes | required}


def results_placement(job: Job, create: Create) -> Object:
    """Away from worker 0, which writes most files, so that one node's loss leaves a copy.

    It waits for a lost node for good: once the workers are gone, nothing could replace its files.
    """
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoExecute"} for key in _LOST_NODE]
    if create.avoid_node:  # alone, since the scheduler would weigh the two wishes alike
        affinity = {"nodeAffinity": {_PREFERRED: _avoid([create.avoid_node])}}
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


def _by_name(nodes: Sequence[str]) -> list[Object]:
    """A requirement on a field takes only one value."""
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def _avoid(nodes: Sequence[str]) -> list[Object]:
    """Karpenter reads only labels, but a node's hostname label need not be its name."""
    short = [node for node in nodes if len(node) <= _MAX_LABEL_LENGTH]
    others = {"key": _HOSTNAME, "operator": "NotIn", "values": short}
    by_label = {"weight": 100, "preference": {"matchExpressions": [others]}}
    by_name = {"weight": 99, "preference": {"matchFields": _by_name(nodes)}}
    return [by_label, by_name] if short else [by_name]
