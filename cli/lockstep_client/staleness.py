"""Tells whether an operator still keeps a job's status up to date."""

import json
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from lockstep_api.status import Status
from lockstep_client.cluster import Cluster
from lockstep_client.errors import ApiError

STALE = "this status is stale: Lockstep's operator is not running; install it, or start it"
_STALE_SECONDS = 30  # well over a change of the leading replica


def lease_path(status: Status) -> str | None:
    namespace, _, name = (status.bookkeeping.lease or "").partition("/")
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}" if name else None


def is_stale(cluster: Cluster, status: Status) -> bool:
    """By the operator's Lease. The right to read that goes when the chart is uninstalled."""
    if status.finished or not (path := lease_path(status)):
        return False
    try:
        answer = cluster.open("GET", path)
    except ApiError as error:
        return error.status in (403, 404)
    lease = json.loads(answer.data)["spec"]
    if not lease.get("holderIdentity"):
        return True
    # By the cluster's clock, since this machine's may be wrong.
    date = answer.headers.get("Date")
    now = parsedate_to_datetime(date) if date else datetime.now(UTC)
    return (now - datetime.fromisoformat(lease["renewTime"])).total_seconds() > _STALE_SECONDS
