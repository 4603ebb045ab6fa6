"""What a check finds, and the few ways in which checks read the cluster."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from lockstep_client.cluster import Cluster, Object
from lockstep_client.errors import ApiError

OURS = "app.kubernetes.io/name=lockstep"


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem", "unknown"]
    text: str
    cure: str = ""


Findings = Iterator[Finding]


def get(cluster: Cluster, path: str, **query: object) -> Object | None:
    try:
        return cluster.call("GET", path, None, **query)
    except ApiError as error:
        if error.status != 404:
            raise
        return None


def items(cluster: Cluster, path: str, selector: str = "") -> list[Object]:
    return list((get(cluster, path, labelSelector=selector) or {}).get("items") or ())


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])
