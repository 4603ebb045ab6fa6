"""Says whether the operator can see the signals by which the cluster reports faulty nodes."""

from lockstep_api import NODE_ACCESS_ANNOTATION
from lockstep_api.status import Status
from lockstep_cli.checks.findings import Finding, get
from lockstep_client.cluster import Cluster
from lockstep_client.staleness import lease_path


def judge(cluster: Cluster, status: Status) -> Finding:
    """`status` is that of any job which the operator has seen."""
    lease = get(cluster, path) if (path := lease_path(status)) else None
    unreadable = lease and lease["metadata"].get("annotations", {}).get(NODE_ACCESS_ANNOTATION)
    if unreadable is None:
        text = "cannot tell whether the operator sees which nodes are faulty"
        return Finding("unknown", text, "upgrade the chart")
    if not unreadable:
        return Finding("ok", "the operator sees which nodes the cluster reports as faulty")
    resources = unreadable.replace(",", " and ")
    return Finding(
        "warning",
        f"the operator may not read {resources}, so it misses the faults that the cluster reports"
        " there; a job's own evidence still moves its workers",
        f"give its ServiceAccount a ClusterRole to list and watch {resources}, and restart it",
    )
